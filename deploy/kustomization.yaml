# Installs the operator without Helm. Set your two images below, then: kubectl apply -k crds && kubectl apply -k deploy
# The CRD is in a separate folder so that `kubectl delete -k deploy` does not delete the RLHFJobs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [namespace.yaml, operator.yaml]
images:
  - {name: rlhf-operator, newName: registry.example.com/ml/rlhf-operator}
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: rlhf-operator, namespace: rlhf-system}
      spec:
        template:
          spec:
            containers:
              - name: operator
                env:
                  - {name: RLHF_TRAINER_IMAGE, value: "registry.example.com/ml/rlhf-trainer:0.1.0"}
