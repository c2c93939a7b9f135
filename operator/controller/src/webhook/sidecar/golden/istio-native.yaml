# A Guaranteed pod after Istio's webhook, which runs before ours. The proxy is a native sidecar, and
# the app's probe already goes through it.
metadata:
  labels: {kube-nsq.dev/cluster: main, security.istio.io/tlsMode: istio}
  annotations: {istio.io/rev: default, kubectl.kubernetes.io/default-container: app}
spec:
  initContainers:
    - name: istio-init
      args: [istio-iptables, -u, "1337"]
      resources: {requests: {cpu: 100m, memory: 128Mi}, limits: {cpu: 100m, memory: 128Mi}}
    - name: istio-proxy
      restartPolicy: Always
      ports: [{name: http-envoy-prom, containerPort: 15090, protocol: TCP}]
      resources: {requests: {cpu: 100m, memory: 128Mi}, limits: {cpu: 100m, memory: 128Mi}}
      securityContext: {runAsUser: 1337}
    - name: migrate
      resources: {requests: {cpu: "1", memory: 1Gi}, limits: {cpu: "1", memory: "1073741824"}}
  containers:
    - name: app
      livenessProbe: {httpGet: {path: /app-health/app/livez, port: 15020}}
      resources: {requests: {cpu: "1", memory: 1Gi}, limits: {cpu: "1", memory: 1Gi}}
  volumes:
    - {name: istio-envoy, emptyDir: {medium: Memory}}
    - {name: istio-data, emptyDir: {}}
