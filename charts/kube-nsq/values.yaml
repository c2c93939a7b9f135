image:
  # One image runs the operator, hubs, sidecars and discovery. deploy/install builds it.
  repository: kube-nsq
  # Defaults to the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of image pull Secrets. They must also exist in each namespace with an NsqCluster or its
  # pods.
  pullSecrets: []

# The number of operator replicas. All serve the webhook, and the leader runs the controller.
replicas: 2

# The operator's log level: debug, info, warn or error.
logLevel: info

# The validity period of webhook and link certificates. They are renewed after half of it.
certificateLifetime: 90d

# If true, pods set no user or group ID instead of 65532, for a platform that assigns them.
# OpenShift is detected automatically.
platformAssignsUser: false

crds:
  # Set to false to manage the CRDs outside the release, with deploy/crds.yaml.
  install: true

resources:
  requests: {cpu: 20m, memory: 48Mi}
  limits: {memory: 256Mi}

nodeSelector: {}
tolerations: []
priorityClassName: ""
podAnnotations: {}

# Merged into the operator's pod template, for labels, affinity, topology spread, a security context
# and the like. The container's name is operator; its args and env are appended.
podTemplate: {}

# The port on which the API server calls the webhook. A private GKE cluster allows 10250.
webhook:
  port: 9443
# The port of the operator's probes and metrics.
health:
  port: 8080
# For an API server that cannot reach pod addresses, as on EKS with Calico. Both ports must then be
# free on the nodes, and each replica needs a node of its own.
hostNetwork: false

# A NetworkPolicy that keeps those two ports open in a namespace that denies ingress by default. Each
# NsqCluster has its own spec.networkPolicy.
networkPolicy:
  enabled: false

# See docs/monitoring.md. podMonitors and alerts require the Prometheus operator's CRDs.
monitoring:
  podMonitors:
    enabled: false
    interval: 30s
    # The labels that your Prometheus selects, such as {release: kube-prometheus-stack}.
    labels: {}
  alerts:
    enabled: false
    labels: {}
    # Names of alerts to omit.
    disabled: []
    # The URL of your copy of docs/monitoring.md. Each alert then links to its runbook entry.
    runbookUrl: ""
  # ConfigMaps for Grafana's sidecar.
  dashboards:
    enabled: false
    labels: {grafana_dashboard: "1"}
    annotations: {}
