{{- /* A template, because Helm never upgrades files in crds/. Each CRD has the resource policy keep. */}}
{{- if .Values.crds.install }}
{{ .Files.Get "files/crds.yaml" }}
{{- end }}
