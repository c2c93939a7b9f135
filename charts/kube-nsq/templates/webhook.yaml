apiVersion: v1
kind: Service
metadata:
  {{- include "kube-nsq.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "kube-nsq.selector" . | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: webhook}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  {{- include "kube-nsq.clusterMetadata" . | nindent 2 }}
webhooks:
  - name: sidecar.kube-nsq.dev
    admissionReviewVersions: [v1]
    # The operator adds the caBundle.
    clientConfig:
      service: {name: {{ include "kube-nsq.name" . }}, namespace: {{ .Release.Namespace | quote }}, path: /inject}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
    # Other pods do not depend on the webhook. In particular, the operator's own can always start.
    objectSelector:
      matchExpressions:
        - {key: kube-nsq.dev/cluster, operator: Exists}
        - {key: app.kubernetes.io/name, operator: NotIn, values: [kube-nsq]}
    failurePolicy: Fail
    reinvocationPolicy: IfNeeded
    sideEffects: None
    timeoutSeconds: 10
  # It changes nothing. Only a mutating webhook runs before the schema's patterns, which it explains.
  - name: validation.kube-nsq.dev
    admissionReviewVersions: [v1]
    clientConfig:
      service: {name: {{ include "kube-nsq.name" . }}, namespace: {{ .Release.Namespace | quote }}, path: /validate}
    rules:
      - apiGroups: [kube-nsq.dev]
        apiVersions: [v1alpha1]
        resources: [nsqclusters, topics, channels]
        operations: [CREATE, UPDATE]
        scope: Namespaced
    # Resources can be applied together with the operator, and while it is down.
    failurePolicy: Ignore
    sideEffects: None
    timeoutSeconds: 3
