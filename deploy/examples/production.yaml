# A larger cluster that two other namespaces join. With three hubs, every OK has at least two copies.
apiVersion: kube-nsq.dev/v1alpha1
kind: NsqCluster
metadata: {name: shared}
spec:
  hubs:
    replicas: 3
    threads: 2
    storage: {size: 50Gi}
    resources:
      requests: {cpu: 1, memory: 256Mi}
      limits: {memory: 1Gi}
  sidecar:
    diskLimit: 2Gi
  members:
    namespaces: [shop, checkout]
---
apiVersion: kube-nsq.dev/v1alpha1
kind: Topic
metadata: {name: invoices}
spec: {cluster: shared, acks: Hub}
