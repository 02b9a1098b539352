# A first, short run on your own data, sized for a laptop.
#   rlhf inspect job.yaml   what is in the data, and the memory that each phase needs
#   rlhf run job.yaml       after an edit, only the phases that it touches run again
apiVersion: rlhf.dev/v1alpha1
kind: RLHFJob
metadata:
  name: mine
spec:
  model: distilbert/distilgpt2       # a Hugging Face hub id, or a folder
  phases: [sft, reward, ppo, evaluate]   # these need pairs: a prompt, a chosen and a rejected answer

  data:
    sources:
      - path: DATA
    evalFraction: 0.1                # prompts held out for the verdict
    maxPromptTokens: 96              # rlhf inspect says how much these two cut
    maxResponseTokens: 48
    # distilgpt2 has no chat template. Remove this one for a model that has its own.
    chatTemplate: "{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n\n{% endfor %}{% if add_generation_prompt %}assistant:\n{% endif %}"

  # The steps are few and the learning rates high, to finish in minutes on a CPU.
  # With a GPU and a larger model, start from the defaults: put compute: {gpusPerNode: 1} in place of these three.
  sft: {maxSteps: 20, batchSize: 8, learningRate: 2.0e-4}
  reward: {maxSteps: 20, batchSize: 8, learningRate: 1.0e-4}
  ppo:
    advantage: rloo                  # compares four answers to each prompt, so it needs no critic
    samplesPerPrompt: 4
    maxSteps: 10
    batchSize: 16
    learningRate: 4.0e-5
    kl: {coefficient: 0.05}

  # export: {path: "models/{key}"}   # or s3://, gs://, hf://
  # Only for a cluster: a PersistentVolumeClaim of yours. Relative paths start at its root.
  storage: {claimName: runs}
