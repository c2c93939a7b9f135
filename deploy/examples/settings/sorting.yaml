# Readings are buffered for up to ten seconds, and delivered sorted by create_at.
apiVersion: kube-nsq.dev/v1alpha1
kind: Topic
metadata: {name: readings}
spec: {cluster: main}
---
apiVersion: kube-nsq.dev/v1alpha1
kind: Channel
metadata: {name: readings-timeline}
spec:
  topic: readings
  channelName: timeline
  ordering: {sortBy: /create_at, window: 10s}
