# Clicks are retained for a week. The channel starts with all of them, and can be rewound.
apiVersion: kube-nsq.dev/v1alpha1
kind: Topic
metadata: {name: clicks}
spec:
  cluster: main
  retention: {maxAge: 7d, maxSize: 1Gi}
---
apiVersion: kube-nsq.dev/v1alpha1
kind: Channel
metadata: {name: clicks-reports}
spec:
  topic: clicks
  channelName: reports
  startFrom: Beginning
