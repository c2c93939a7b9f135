{{- with .Values.monitoring.podMonitors }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "kube-nsq.monitoringMetadata" (list $ "kube-nsq" .labels) | nindent 2 }}
spec:
  namespaceSelector: {any: true}
  selector:
    matchLabels: {app.kubernetes.io/name: kube-nsq}
  podMetricsEndpoints:
    {{- range list "nsq-http" "nsq-lookup" "health" }}
    - port: {{ . }}
      interval: {{ $.Values.monitoring.podMonitors.interval }}
      relabelings:
        - sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
          targetLabel: component
        {{- include "kube-nsq.clusterRelabeling" "owner" | nindent 8 }}
    {{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "kube-nsq.monitoringMetadata" (list $ "kube-nsq-sidecars" .labels) | nindent 2 }}
spec:
  namespaceSelector: {any: true}
  selector:
    matchExpressions:
      - {key: kube-nsq.dev/cluster, operator: Exists}
  podMetricsEndpoints:
    - port: nsq-http
      interval: {{ .interval }}
      relabelings:
        - {targetLabel: component, replacement: sidecar}
        {{- include "kube-nsq.clusterRelabeling" "cluster" | nindent 8 }}
{{- end }}
{{- end }}
{{- with .Values.monitoring.alerts }}
{{- if .enabled }}
{{- $groups := ($.Files.Get "files/alerts.yaml" | fromYaml).groups }}
{{- $settings := . }}
{{- range $group := $groups }}
{{- $rules := list }}
{{- range $group.rules }}
{{- if $settings.runbookUrl }}
{{- $_ := set .annotations "runbook_url" (printf "%s#%s" $settings.runbookUrl (lower .alert)) }}
{{- end }}
{{- if not (has .alert $settings.disabled) }}
{{- $rules = append $rules . }}
{{- end }}
{{- end }}
{{- $_ := set $group "rules" $rules }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "kube-nsq.monitoringMetadata" (list $ "kube-nsq" .labels) | nindent 2 }}
spec:
  groups:
    {{- toYaml $groups | nindent 4 }}
{{- end }}
{{- end }}
{{- with .Values.monitoring.dashboards }}
{{- if .enabled }}
{{- range $path, $_ := $.Files.Glob "files/dashboards/*.json" }}
{{- $name := printf "kube-nsq-%s" (base $path | trimSuffix ".json") }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "kube-nsq.monitoringMetadata" (list $ $name $.Values.monitoring.dashboards.labels) | nindent 2 }}
  annotations: {{ toJson $.Values.monitoring.dashboards.annotations }}
data:
  {{ $name }}.json: {{ $.Files.Get $path | quote }}
{{- end }}
{{- end }}
{{- end }}
