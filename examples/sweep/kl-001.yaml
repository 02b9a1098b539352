# The first of six KL coefficients. This job trains the SFT and reward models, and the other five reuse them.
apiVersion: rlhf.dev/v1alpha1
kind: RLHFJob
metadata:
  name: kl-001
spec:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  data:
    sources:
      - path: data/pairs.jsonl
  ppo:
    maxSteps: 200
    kl: {coefficient: 0.01}
  compute: {gpusPerNode: 1}
  storage: {claimName: runs}
