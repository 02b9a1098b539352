# Syncs a folder that holds job.yaml, and any resources that follow the job in a later sync wave.
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: helper
  namespace: argocd
spec:
  project: default
  source: {repoURL: "https://git.example.com/ml/models.git", targetRevision: main, path: helper}
  destination: {name: in-cluster, namespace: research}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
