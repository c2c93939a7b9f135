# Three pods that publish to their own sidecar. The label alone adds them to the cluster.
apiVersion: apps/v1
kind: Deployment
metadata: {name: producer}
spec:
  replicas: 3
  selector:
    matchLabels: {app: producer}
  template:
    metadata:
      labels: {app: producer, kube-nsq.dev/cluster: main}
    spec:
      containers:
        - name: app
          image: busybox:1.37
          command: [sh, -c]
          args:
            - |
              trap exit TERM
              n=0
              while :; do
                wget -qO /dev/null --post-data "$HOSTNAME $n" "http://127.0.0.1:4151/pub?topic=orders" &&
                  echo "published $HOSTNAME $n"
                n=$((n + 1))
                sleep 1
              done
