# The operator creates objects in a member namespace, and lets discovery list its pods. Adding one
# therefore requires a cluster-wide permission. Like the CRDs, this policy is kept on uninstall.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "kube-nsq.clusterMetadata" . | nindent 2 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [kube-nsq.dev], apiVersions: ["*"], resources: [nsqclusters], operations: [CREATE, UPDATE]}
  variables:
    - name: namespaces
      expression: object.?spec.?members.?namespaces.orValue([])
    - name: oldNamespaces
      expression: "oldObject == null ? [] : oldObject.?spec.?members.?namespaces.orValue([])"
    - name: selector
      expression: object.?spec.?members.?namespaceSelector
    - name: addsNoMembers
      expression: >-
        variables.namespaces.all(name, name == request.namespace || name in variables.oldNamespaces) &&
        (!variables.selector.hasValue() ||
        oldObject != null && variables.selector == oldObject.?spec.?members.?namespaceSelector)
  validations:
    - expression: >-
        authorizer.group('kube-nsq.dev').resource('nsqclusters').check('admit').allowed() || variables.addsNoMembers
      reason: Forbidden
      message: adding to spec.members requires the verb admit on nsqclusters, from a ClusterRoleBinding
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "kube-nsq.clusterMetadata" . | nindent 2 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  policyName: {{ include "kube-nsq.name" . }}
  validationActions: [Deny]
