# The same as kl-001, except for the KL coefficient. See docs/cluster.md.
apiVersion: rlhf.dev/v1alpha1
kind: RLHFJob
metadata:
  name: kl-005
spec:
  reuseFrom: kl-001
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  data:
    sources:
      - path: data/pairs.jsonl
  ppo:
    maxSteps: 200
    kl: {coefficient: 0.05}
  compute: {gpusPerNode: 1}
  storage: {claimName: runs}
