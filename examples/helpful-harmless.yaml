# A weighted sum of two reward models. This job trains the helpfulness model, and the job in benchmarks/harmless
# trains the harmlessness model.
# Paths start at this file's folder, or at the claim's root: put the data and that job's run folder there.
apiVersion: rlhf.dev/v1alpha1
kind: RLHFJob
metadata:
  name: helpful-harmless
spec:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  phases: [reward, ppo, evaluate]
  data:
    sources:
      - {path: hh-rlhf/helpful-base/train.jsonl.gz, use: [reward, ppo]}
      - {path: hh-rlhf/harmless-base/train.jsonl.gz, use: [ppo]} # prompts on which the two rewards conflict
  reward: {minAccuracy: 0.6}
  ppo:
    rewards: # each is logged on its own, as reward/helpful and reward/harmless
      - {name: helpful, phase: reward, weight: 0.6}
      - {name: harmless, model: runs/harmless/reward/model, weight: 0.4}
    score: {normalize: true, missingEosPenalty: 1}
    kl: {coefficient: 0.05, target: 6}
  compute: {gpusPerNode: 1}
  storage: {claimName: runs}
