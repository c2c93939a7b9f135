# A pod after `linkerd inject --manual`. Linkerd's webhook runs after ours, and then inserts the same
# two containers before all others.
metadata:
  labels: {kube-nsq.dev/cluster: main, linkerd.io/control-plane-ns: linkerd}
spec:
  initContainers:
    - {name: linkerd-init, args: [--proxy-uid, "2102"]}
    - name: linkerd-proxy
      restartPolicy: Always
      ports: [{name: linkerd-proxy, containerPort: 4143}, {name: linkerd-admin, containerPort: 4191}]
      startupProbe: {httpGet: {path: /ready, port: 4191}}
      securityContext: {runAsUser: 2102}
    - name: migrate
  containers:
    - name: app
  volumes:
    - {name: linkerd-proxy-init-xtables-lock, emptyDir: {}}
    - {name: linkerd-identity-end-entity, emptyDir: {medium: Memory}}
