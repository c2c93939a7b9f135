# A payment whose id was seen in the last ten minutes is acknowledged, and not delivered again.
apiVersion: kube-nsq.dev/v1alpha1
kind: Topic
metadata: {name: payments}
spec:
  cluster: main
  deduplicate: {key: /paymentId, window: 10m}
---
apiVersion: kube-nsq.dev/v1alpha1
kind: Channel
metadata: {name: payments-charge}
spec:
  topic: payments
  channelName: charge
