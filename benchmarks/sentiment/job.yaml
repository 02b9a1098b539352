# Teaches distilgpt2 to continue film reviews positively. run.py puts the data beside a copy of this file.
apiVersion: rlhf.dev/v1alpha1
kind: RLHFJob
metadata:
  name: sentiment
spec:
  model: distilbert/distilgpt2
  phases: [sft, reward, ppo]
  data:
    sources:
      - path: pairs.jsonl
    evalFraction: 0.12
    maxPromptTokens: 16
    maxResponseTokens: 32
  sft:
    batchSize: 16
    learningRate: 5.0e-5
  reward:
    batchSize: 16
    epochs: 2
    learningRate: 5.0e-5
    warmupSteps: 5
    evalEverySteps: 30
  ppo:
    maxSteps: 40
    batchSize: 32
    miniBatchSize: 16
    learningRate: 2.0e-5
    kl: {coefficient: 0.1}
    critic: {learningRate: 2.0e-5}
    score: {normalize: true}
