apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "kube-nsq.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "kube-nsq.clusterMetadata" . | nindent 2 }}
rules:
  - apiGroups: [kube-nsq.dev]
    resources: [nsqclusters]
    verbs: [get, list, watch]
  - apiGroups: [kube-nsq.dev]
    resources: [topics, channels]
    verbs: [get, list, watch]
  - apiGroups: [kube-nsq.dev]
    resources: [nsqclusters/status, topics/status, channels/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get, list, watch]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
  # The objects of an NsqCluster. Kubernetes garbage-collects them with their owner.
  - apiGroups: [""]
    resources: [configmaps, serviceaccounts]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [apps]
    resources: [deployments, statefulsets]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [get, list, watch, create, patch]
  # These also exist in member namespaces, where the operator must delete them.
  - apiGroups: [""]
    resources: [secrets, services]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [roles, rolebindings]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [get, list, watch, create, patch, delete]
  # To give each container resources that its namespace admits.
  - apiGroups: [""]
    resources: [limitranges, resourcequotas]
    verbs: [list, watch]
  # To sequence a rollout of the hubs, and to report sidecars that exit with unsent messages.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, patch, delete]
  # To find the hubs' zones, and the volumes of a deleted cluster. Discovery is granted both.
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [list, watch]
  # To grow the hubs' volumes. Claims are created only in dry runs.
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [create, patch, delete]
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [list]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses]
    verbs: [list]
  - apiGroups: [apps]
    resources: [statefulsets]
    verbs: [delete]
  # Unused by the operator, which grants it to discovery for the ConfigMap of the shards' records.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [update]
  # Unused by the operator, which grants these for discovery's gateway.
  - apiGroups: [""]
    resources: [services/proxy]
    verbs: [get]
  - apiGroups: [kube-nsq.dev]
    resources: [accesstickets]
    verbs: [get, delete]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [{{ include "kube-nsq.name" . }}]
    verbs: [list, watch, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "kube-nsq.clusterMetadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ include "kube-nsq.name" . }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "kube-nsq.name" . }}, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "kube-nsq.metadata" . | nindent 2 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ include "kube-nsq.name" . }}]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "kube-nsq.metadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ include "kube-nsq.name" . }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "kube-nsq.name" . }}, namespace: {{ .Release.Namespace | quote }}}
