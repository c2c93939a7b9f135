# The channel receives only paid signups from France or Germany with an address under .eu.
apiVersion: kube-nsq.dev/v1alpha1
kind: Topic
metadata: {name: signups}
spec: {cluster: main}
---
apiVersion: kube-nsq.dev/v1alpha1
kind: Channel
metadata: {name: signups-europe}
spec:
  topic: signups
  channelName: europe
  filter:
    - {key: /plan, equals: paid}
    - {key: /address/country, oneOf: [FR, DE]}
    - {key: /email, matches: '\.eu$'}
