# Tells Kustomize where an RLHFJob names a ConfigMap, so that the generated name is written there too.
nameReference:
  - kind: ConfigMap
    fieldSpecs:
      - {kind: RLHFJob, path: spec/files/configMap}
