apiVersion: v2
name: kube-nsq
description: NSQ for Kubernetes, with a durable sidecar broker in each producer pod
type: application
version: 0.1.0
appVersion: 0.1.0
# Native sidecars and the sleep hook are enabled by default from 1.30.
kubeVersion: ">=1.30.0-0"
keywords: [nsq, messaging, queue, operator]
