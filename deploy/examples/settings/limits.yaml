# At its limit, jobs rejects publishes, and positions drops its oldest messages.
apiVersion: kube-nsq.dev/v1alpha1
kind: Topic
metadata: {name: jobs}
spec:
  cluster: main
  limits: {maxSize: 100Mi}
---
apiVersion: kube-nsq.dev/v1alpha1
kind: Channel
metadata: {name: jobs-workers}
spec:
  topic: jobs
  channelName: workers
---
apiVersion: kube-nsq.dev/v1alpha1
kind: Topic
metadata: {name: positions}
spec:
  cluster: main
  limits: {maxAge: 1m, whenFull: DropOldest}
---
apiVersion: kube-nsq.dev/v1alpha1
kind: Channel
metadata: {name: positions-map}
spec:
  topic: positions
  channelName: map
