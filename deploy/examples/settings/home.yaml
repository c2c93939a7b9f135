# The channel is totally ordered, on hub 0's shard. Changing homeHub migrates the topic.
apiVersion: kube-nsq.dev/v1alpha1
kind: Topic
metadata: {name: changes}
spec:
  cluster: main
  homeHub: 0
---
apiVersion: kube-nsq.dev/v1alpha1
kind: Channel
metadata: {name: changes-replica}
spec:
  topic: changes
  channelName: replica
  ordering: {}
