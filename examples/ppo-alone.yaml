# PPO alone, from the SFT model and the reward model that an earlier job called quickstart has finished.
# Put this file beside that job's runs/ folder.
apiVersion: rlhf.dev/v1alpha1
kind: RLHFJob
metadata:
  name: ppo-alone
spec:
  model: runs/quickstart/sft/model
  phases: [ppo, evaluate]
  data:
    sources:
      - path: quickstart/data/pairs.jsonl # only its prompts are read
    evalFraction: 0.1 # as in that job, so that the same prompts are held out
    maxPromptTokens: 32
    maxResponseTokens: 20
  ppo:
    rewards:
      - {name: preferred, model: runs/quickstart/reward/model}
    critic: {model: runs/quickstart/reward/model, learningRate: 3.0e-5}
    maxSteps: 10
    batchSize: 16
    learningRate: 6.0e-5
    kl: {coefficient: 0.05}
  storage: {claimName: runs}
