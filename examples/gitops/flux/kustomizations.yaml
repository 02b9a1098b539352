# Trains the RLHFJob in helper/train, and only then applies helper/serve.
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata:
  name: helper-train
  namespace: flux-system
spec:
  sourceRef: {kind: GitRepository, name: models}
  path: helper/train
  targetNamespace: research
  prune: true
  interval: 5m
  # Flux applies no new commit during a health check, so the timeout is short and the check is retried often.
  # The Kustomization shows as not ready until the job has finished.
  timeout: 2m
  retryInterval: 1m
  wait: true
  # Without these expressions, Flux calls the job healthy as soon as training starts. They need Flux 2.5.
  healthCheckExprs:
    - apiVersion: rlhf.dev/v1alpha1
      kind: RLHFJob
      inProgress: status.observedGeneration != metadata.generation
      failed: status.conditions.exists(c, c.type == 'Failed' && c.status == 'True')
      current: status.conditions.exists(c, c.type == 'Complete' && c.status == 'True')
---
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata:
  name: helper-serve
  namespace: flux-system
spec:
  dependsOn: [{name: helper-train}]
  sourceRef: {kind: GitRepository, name: models}
  path: helper/serve
  targetNamespace: research
  prune: true
  interval: 5m
