# A first, short run on your own data, sized for a laptop.
#   rlhf inspect job.yaml   shows statistics on the data, and the memory that each phase needs
#   rlhf run job.yaml       trains; after an edit, only the affected phases run again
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
    evalFraction: 0.1                # the fraction of prompts held out for evaluation
    maxPromptTokens: 96              # rlhf inspect shows how many rows these two limits truncate
    maxResponseTokens: 48
    # distilgpt2 has no chat template. Remove this line for a model that has its own:
    # a template set here is saved with the trained model, and replaces the model's own in the export.
    chatTemplate: "{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n\n{% endfor %}{% if add_generation_prompt %}assistant:\n{% endif %}"

  # The steps are few and the learning rates high, to finish in minutes on a CPU.
  # With a GPU and a larger model, start from the defaults: replace these three sections with compute: {gpusPerNode: 1}.
  sft: {maxSteps: 20, batchSize: 8, learningRate: 2.0e-4}
  reward: {maxSteps: 20, batchSize: 8, learningRate: 1.0e-4}
  ppo:
    advantage: rloo                  # or grpo; both compare the answers to one prompt, and need no critic
    samplesPerPrompt: 4
    maxSteps: 10
    batchSize: 16                    # responses per step: 4 prompts with 4 answers each
    learningRate: 4.0e-5
    kl: {coefficient: 0.05}

  # export: {path: "models/{key}"}   # or s3://, gs://, hf://
  # Only for a cluster: a PersistentVolumeClaim of yours. Relative paths start at its root.
  storage: {claimName: runs}
