apiVersion: kube-nsq.dev/v1alpha1
kind: Topic
metadata:
  name: payments
spec:
  cluster: main
  acks: Local
  deduplicate: {key: /id, window: 36500d}
---
apiVersion: kube-nsq.dev/v1alpha1
kind: Channel
metadata:
  name: ledger
spec:
  topic: payments
  deadLetter: {maxAttempts: 2}
