# An email that fails three times moves to the topic emails.sender.dead.
apiVersion: kube-nsq.dev/v1alpha1
kind: Topic
metadata: {name: emails}
spec: {cluster: main}
---
apiVersion: kube-nsq.dev/v1alpha1
kind: Channel
metadata: {name: emails-sender}
spec:
  topic: emails
  channelName: sender
  deadLetter: {maxAttempts: 3}
