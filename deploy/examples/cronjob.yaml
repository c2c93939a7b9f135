# Publishes every night. Each OK means that the hubs have the message, so the pod may exit at once,
# and its sidecar stops with it.
apiVersion: batch/v1
kind: CronJob
metadata: {name: report}
spec:
  schedule: "0 3 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      template:
        metadata:
          # The label belongs on the pod's template, and not on the CronJob or the Job.
          labels: {app: report, kube-nsq.dev/cluster: main}
        spec:
          restartPolicy: Never
          containers:
            - name: app
              image: busybox:1.37
              # With -e, a rejected publish fails the pod, and the Job tries again.
              command: [sh, -ec]
              args:
                - |
                  for n in 0 1 2; do
                    wget -qO /dev/null --post-data "$HOSTNAME $n" "http://127.0.0.1:4151/pub?topic=orders"
                  done
