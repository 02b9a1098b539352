# DPO with LoRA: one model in memory, and no reward model.
apiVersion: rlhf.dev/v1alpha1
kind: RLHFJob
metadata:
  name: dpo-lora
spec:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  phases: [dpo]
  data:
    sources:
      - path: data/pairs.jsonl # pairs in any layout: text, messages, transcripts or ShareGPT
  dpo:
    beta: 0.1
    lora: {rank: 16}
    learningRate: 5.0e-5 # LoRA needs a higher learning rate than the default
    batchSize: 16
  compute: {gpusPerNode: 1}
  export: {path: "models/dpo-{key}"} # {key} is the model's cache key; the adapters are merged in
  storage: {claimName: runs}
