{{/* The operator's pod template, without the value podTemplate. */}}
{{- define "kube-nsq.defaultPodTemplate" -}}
metadata:
  labels:
    {{- include "kube-nsq.selector" . | nindent 4 }}
  {{- with .Values.podAnnotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  serviceAccountName: {{ include "kube-nsq.name" . }}
  enableServiceLinks: false
  {{- include "kube-nsq.pullSecrets" . | nindent 2 }}
  {{- if .Values.hostNetwork }}
  hostNetwork: true
  dnsPolicy: ClusterFirstWithHostNet
  {{- end }}
  {{- with .Values.nodeSelector }}
  nodeSelector: {{ toJson . }}
  {{- end }}
  {{- with .Values.tolerations }}
  tolerations: {{ toJson . }}
  {{- end }}
  {{- with .Values.priorityClassName }}
  priorityClassName: {{ quote . }}
  {{- end }}
  affinity:
    podAntiAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
        - weight: 100
          podAffinityTerm:
            topologyKey: kubernetes.io/hostname
            labelSelector:
              matchLabels:
                {{- include "kube-nsq.selector" . | nindent 16 }}
  containers:
    - name: operator
      image: {{ include "kube-nsq.image" . | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      command: [/usr/local/bin/nsq-operator, run]
      args:
        - --name={{ include "kube-nsq.name" . }}
        - --image={{ include "kube-nsq.image" . }}
        - --image-pull-policy={{ .Values.image.pullPolicy }}
        {{- range .Values.image.pullSecrets }}
        - --image-pull-secret={{ . }}
        {{- end }}
        - --certificate-lifetime={{ .Values.certificateLifetime }}
        {{- if include "kube-nsq.assignsUser" . }}
        - --platform-assigns-user
        {{- end }}
        {{- if .Values.hostNetwork }}
        - --host-network
        {{- end }}
        - --webhook-port={{ .Values.webhook.port }}
        - --health-port={{ .Values.health.port }}
        - --log-level={{ .Values.logLevel }}
      env:
        - name: POD_NAME
          valueFrom: {fieldRef: {fieldPath: metadata.name}}
      ports:
        - name: webhook
          containerPort: {{ .Values.webhook.port }}
        - name: health
          containerPort: {{ .Values.health.port }}
      readinessProbe:
        httpGet: {path: /readyz, port: health}
        periodSeconds: 2
        timeoutSeconds: 5
      livenessProbe:
        httpGet: {path: /livez, port: health}
        timeoutSeconds: 5
        failureThreshold: 6
      lifecycle:
        # The API server can still call the webhook shortly after the pod is deleted.
        preStop: {sleep: {seconds: 3}}
      resources: {{ toJson .Values.resources }}
      terminationMessagePolicy: FallbackToLogsOnError
      securityContext:
        {{- include "kube-nsq.securityContext" . | nindent 8 }}
{{- end }}

{{/* Merges the value podTemplate into that. Maps are merged and lists replaced, except that
containers are matched by name, and their args and env are appended. */}}
{{- define "kube-nsq.podTemplate" -}}
{{- $pod := include "kube-nsq.defaultPodTemplate" . | fromYaml -}}
{{- $patch := deepCopy (.Values.podTemplate | default dict) -}}
{{- $operator := first $pod.spec.containers -}}
{{- $containers := list $operator -}}
{{- range dig "spec" "containers" list $patch -}}
  {{- if eq .name $operator.name -}}
    {{- $lists := dict "args" (concat $operator.args (.args | default list)) "env" (concat $operator.env (.env | default list)) -}}
    {{- $_ := mergeOverwrite $operator . $lists -}}
  {{- else -}}
    {{- $containers = append $containers . -}}
  {{- end -}}
{{- end -}}
{{- $selector := include "kube-nsq.selector" . | fromYaml -}}
{{- mergeOverwrite $pod $patch (dict "metadata" (dict "labels" $selector) "spec" (dict "containers" $containers)) | toYaml -}}
{{- end }}

{{/* Non-empty if the platform assigns user IDs. */}}
{{- define "kube-nsq.assignsUser" -}}
{{- if or .Values.platformAssignsUser (.Capabilities.APIVersions.Has "security.openshift.io/v1") }}true{{ end -}}
{{- end }}

{{- define "kube-nsq.securityContext" -}}
runAsNonRoot: true
{{- if not (include "kube-nsq.assignsUser" .) }}
runAsUser: 65532
runAsGroup: 65532
{{- end }}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "kube-nsq.pullSecrets" -}}
{{- with .Values.image.pullSecrets -}}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end -}}
{{- end }}
