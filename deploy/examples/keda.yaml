# Scales consumer.yaml by the depth of its channel, with KEDA's own NSQ scaler.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: billing}
spec:
  scaleTargetRef: {name: billing}
  minReplicaCount: 1
  maxReplicaCount: 20
  triggers:
    - type: nsq
      metadata:
        # KEDA calls from its own namespace, so the name includes the NsqCluster's namespace.
        nsqLookupdHTTPAddresses: main-lookup.default:4161
        topic: orders
        channel: billing
        # The target number of queued messages per replica.
        depthThreshold: "1000"
