{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "rlhf-operator.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "rlhf-operator.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  {{- /* A rule with no peers would let everyone in. */}}
  {{- with .Values.networkPolicy.metricsFrom }}
  ingress:
    - ports: [{port: metrics}]
      from: {{- toYaml . | nindent 8 }}
  {{- end }}
{{- range .Values.networkPolicy.jobNamespaces | default .Values.watchNamespaces }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "rlhf-operator.name" $ }}-trainers
  namespace: {{ . | quote }}
  labels: {{- include "rlhf-operator.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/managed-by: rlhf-operator}
  policyTypes: [Ingress]
  ingress:
    # Ranks connect to each other on arbitrary ports, without authentication.
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/managed-by: rlhf-operator}
    - ports: [{port: metrics}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ $.Release.Namespace | quote }}}
          podSelector:
            matchLabels: {{- include "rlhf-operator.selector" $ | nindent 14 }}
        {{- with $.Values.networkPolicy.metricsFrom }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
{{- end }}
