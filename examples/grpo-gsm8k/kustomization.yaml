apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [job.yaml]
configMapGenerator:
  - name: gsm8k-rewards
    files: [rewards.py]
configurations: [references.yaml]
