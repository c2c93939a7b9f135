# A pod after Istio's webhook without native sidecars: the proxy is an ordinary container, and
# istio-init comes last. Its owner lets the cluster autoscaler discard the proxy's volume.
metadata:
  labels: {kube-nsq.dev/cluster: main, security.istio.io/tlsMode: istio}
  annotations:
    cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes: istio-data
    sidecar.istio.io/nativeSidecar: "false"
spec:
  initContainers:
    - name: migrate
    - {name: istio-init, args: [istio-iptables, -u, "1337"]}
  containers:
    - name: app
      livenessProbe: {httpGet: {path: /app-health/app/livez, port: 15020}}
    - name: istio-proxy
      ports: [{name: http-envoy-prom, containerPort: 15090, protocol: TCP}]
      resources: {requests: {cpu: 100m, memory: 128Mi}, limits: {cpu: "2", memory: 1Gi}}
      securityContext: {runAsUser: 1337}
  volumes:
    - {name: istio-envoy, emptyDir: {medium: Memory}}
    - {name: istio-data, emptyDir: {}}
