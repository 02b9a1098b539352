# GRPO with a verifiable reward. run.py writes the synthetic sums beside this file.
apiVersion: rlhf.dev/v1alpha1
kind: RLHFJob
metadata:
  name: arithmetic
spec:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  phases: [ppo, evaluate]
  data:
    sources:
      - path: train.csv
      - {path: test.csv, use: [eval]}
    maxPromptTokens: 64
    maxResponseTokens: 16
  ppo:
    advantage: grpo
    samplesPerPrompt: 8
    batchSize: 64
    maxSteps: 30
    learningRate: 1.0e-5
    kl: {coefficient: 0}
    rewards:
      - {name: correct, match: {column: answer, pattern: '\d+'}}   # the last number in the response
  compute: {precision: fp32}
