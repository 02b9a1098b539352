# Teaches a small pretrained model to answer complaints kindly and to offer a fix.
#   rlhf run job.yaml           on this machine; after an edit, only the affected phases run again
#   kubectl apply -f job.yaml   on a cluster; see storage, at the end
apiVersion: rlhf.dev/v1alpha1
kind: RLHFJob
metadata:
  name: quickstart
spec:
  model: distilbert/distilgpt2       # a Hugging Face hub id, or a folder
  phases: [sft, reward, ppo, evaluate]

  data:
    sources:
      # Synthetic rows of {"prompt": ..., "chosen": ..., "rejected": ...}. Put your own file here.
      - path: data/pairs.jsonl
    evalFraction: 0.1                # the fraction of prompts held out for evaluation
    maxPromptTokens: 32              # the sample's texts are short: raise both for your own data
    maxResponseTokens: 20

  # The steps are few and the learning rates high, to finish in minutes on a CPU.
  # For your own model and data, start from the defaults: remove these three sections.
  sft:                               # fine-tunes on every chosen answer, including the mediocre ones
    maxSteps: 20
    batchSize: 12
    learningRate: 3.0e-4
  reward:                            # learns which answer of a pair was preferred
    maxSteps: 14
    batchSize: 8
    learningRate: 1.5e-4
  ppo:                               # moves the model towards answers that the reward model scores highly
    # For GRPO, keep this phase: add advantage: grpo and samplesPerPrompt: 4, and remove critic.
    maxSteps: 10
    batchSize: 16                    # responses per step, not prompts
    learningRate: 6.0e-5
    critic:
      learningRate: 3.0e-5
    kl:
      coefficient: 0.05              # a higher value keeps the model closer to the SFT model

  # Only for a cluster: a PersistentVolumeClaim of yours. Relative paths start at its root, so copy data/ there.
  storage: {claimName: runs}
  # compute: {nodes: 2, gpusPerNode: 8, nodePool: gpu}
