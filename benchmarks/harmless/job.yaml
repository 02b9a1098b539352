# A reward model on Anthropic's hh-rlhf. Put harmless-base/test.jsonl.gz beside this file.
apiVersion: rlhf.dev/v1alpha1
kind: RLHFJob
metadata:
  name: harmless
spec:
  model: distilbert/distilgpt2
  phases: [reward]
  data:
    sources:
      - path: test.jsonl.gz
    evalFraction: 0.2
    maxPromptTokens: 128
    maxResponseTokens: 96
  reward: {batchSize: 16, learningRate: 5.0e-5, warmupSteps: 10}
  compute: {precision: fp32}
