# Each account's transfers are delivered one at a time and in order. Accounts are independent.
apiVersion: kube-nsq.dev/v1alpha1
kind: Topic
metadata: {name: transfers}
spec: {cluster: main}
---
apiVersion: kube-nsq.dev/v1alpha1
kind: Channel
metadata: {name: transfers-ledger}
spec:
  topic: transfers
  channelName: ledger
  ordering: {key: /account}
