{{- if (.Values.networkPolicy).enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "kube-nsq.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "kube-nsq.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # No selector matches the API server, so any address is allowed.
    - ports:
        - {protocol: TCP, port: {{ .Values.webhook.port }}}
        - {protocol: TCP, port: {{ .Values.health.port }}}
{{- end }}
