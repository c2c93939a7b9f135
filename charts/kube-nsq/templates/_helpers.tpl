{{/* Independent of the release name: one operator serves a whole Kubernetes cluster, and fixed
names make Helm reject a second release. */}}
{{- define "kube-nsq.name" -}}
kube-nsq
{{- end }}

{{- define "kube-nsq.selector" -}}
app.kubernetes.io/name: kube-nsq
app.kubernetes.io/component: operator
{{- end }}

{{- define "kube-nsq.labels" -}}
labels:
  {{- include "kube-nsq.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{- define "kube-nsq.clusterMetadata" -}}
name: {{ include "kube-nsq.name" . }}
{{ include "kube-nsq.labels" . }}
{{- end }}

{{- define "kube-nsq.metadata" -}}
{{ include "kube-nsq.clusterMetadata" . }}
namespace: {{ .Release.Namespace | quote }}
{{- end }}

{{/* YAML parses an all-digit tag as a number. */}}
{{- define "kube-nsq.image" -}}
{{- $tag := .Values.image.tag | default .Chart.AppVersion -}}
{{ .Values.image.repository }}:{{ kindIs "float64" $tag | ternary (int64 $tag) $tag }}
{{- end }}

{{/* Arguments: the root context, a name, and the labels that Prometheus or Grafana selects. */}}
{{- define "kube-nsq.monitoringMetadata" -}}
name: {{ index . 1 }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{ merge (dict) (last .) (dict "app.kubernetes.io/name" "kube-nsq") | toJson }}
{{- end }}

{{/* Sets nsq_cluster from the pod's labels kube-nsq.dev/X-namespace and kube-nsq.dev/X. */}}
{{- define "kube-nsq.clusterRelabeling" -}}
- sourceLabels:
    - __meta_kubernetes_pod_label_kube_nsq_dev_{{ . }}_namespace
    - __meta_kubernetes_pod_label_kube_nsq_dev_{{ . }}
  separator: /
  regex: (.+/.+)
  targetLabel: nsq_cluster
{{- end }}
