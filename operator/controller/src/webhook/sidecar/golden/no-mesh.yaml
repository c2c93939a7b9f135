# A pod without a mesh, or before the webhook of a mesh that runs after ours.
metadata:
  labels: {kube-nsq.dev/cluster: main}
spec:
  containers:
    - name: app
