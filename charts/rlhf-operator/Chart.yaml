apiVersion: v2
name: rlhf-operator
description: Runs RLHFJobs, from supervised fine-tuning to PPO, as multi-node DeepSpeed Jobs
type: application
version: 0.1.0
appVersion: 0.1.0
# From 1.31, pod failure policies are stable, and a Job is marked as finished only after its pods have stopped.
kubeVersion: ">=1.31.0-0"
