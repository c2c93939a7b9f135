# A consumer that uses the official Python client. It needs no label and no sidecar.
apiVersion: apps/v1
kind: Deployment
metadata: {name: billing}
spec:
  selector:
    matchLabels: {app: billing}
  template:
    metadata:
      labels: {app: billing}
    spec:
      containers:
        - name: app
          image: python:3.11-slim
          command: [sh, -c, 'pip install --quiet pynsq && exec python -u -c "$CONSUMER"']
          env:
            - name: CONSUMER
              value: |
                import nsq

                def handle(message: nsq.Message) -> bool:
                    print(message.body.decode())
                    return True

                nsq.Reader(
                    topic="orders",
                    channel="billing",
                    lookupd_http_addresses=["main-lookup:4161"],
                    lookupd_poll_interval=5,
                    message_handler=handle,
                )
                nsq.run()
