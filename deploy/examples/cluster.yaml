# One cluster, one topic, and three channels that each receive every message.
apiVersion: kube-nsq.dev/v1alpha1
kind: NsqCluster
metadata: {name: main}
spec: {}
---
apiVersion: kube-nsq.dev/v1alpha1
kind: Topic
metadata: {name: orders}
spec: {cluster: main}
---
apiVersion: kube-nsq.dev/v1alpha1
kind: Channel
metadata: {name: orders-billing}
spec: {topic: orders, channelName: billing}
---
apiVersion: kube-nsq.dev/v1alpha1
kind: Channel
metadata: {name: orders-shipping}
spec: {topic: orders, channelName: shipping}
---
apiVersion: kube-nsq.dev/v1alpha1
kind: Channel
metadata: {name: orders-audit}
spec: {topic: orders, channelName: audit}
