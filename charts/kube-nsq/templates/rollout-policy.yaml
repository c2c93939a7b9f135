# The StatefulSet controller would replace a live hub while one with a lower ordinal is down, or
# while other replicas of its shards are out of sync. The operator labels the hubs that must keep
# running. No other client's deletions are affected.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ include "kube-nsq.name" . }}-rollout
  {{- include "kube-nsq.labels" . | nindent 2 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [DELETE]}
    objectSelector:
      matchLabels: {kube-nsq.dev/rollout-protected: "true"}
  matchConditions:
    - name: statefulset-controller
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:statefulset-controller'
  validations:
    - expression: oldObject.status.phase != 'Running'
      reason: Forbidden
      message: another hub is down or out of sync, so the rollout replaces this one after that hub has recovered
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ include "kube-nsq.name" . }}-rollout
  {{- include "kube-nsq.labels" . | nindent 2 }}
spec:
  policyName: {{ include "kube-nsq.name" . }}-rollout
  validationActions: [Deny]
