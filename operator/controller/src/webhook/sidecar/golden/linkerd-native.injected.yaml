metadata:
  annotations:
    cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes: nsq-data,nsq-no-token
  labels:
    kube-nsq.dev/cluster: main
    kube-nsq.dev/cluster-namespace: shop
    linkerd.io/control-plane-ns: linkerd
spec:
  containers:
  - name: app
  imagePullSecrets:
  - name: pull
  initContainers:
  - args:
    - --proxy-uid
    - '2102'
    name: linkerd-init
  - name: linkerd-proxy
    ports:
    - containerPort: 4143
      name: linkerd-proxy
    - containerPort: 4191
      name: linkerd-admin
    restartPolicy: Always
    securityContext:
      runAsUser: 2102
    startupProbe:
      httpGet:
        path: /ready
        port: 4191
  - args:
    - omitted
    command:
    - /usr/local/bin/nsqd
    env:
    - name: POD_NAME
      valueFrom:
        fieldRef:
          fieldPath: metadata.name
    - name: POD_IP
      valueFrom:
        fieldRef:
          fieldPath: status.podIP
    - name: POD_SERVICE_ACCOUNT
      valueFrom:
        fieldRef:
          fieldPath: spec.serviceAccountName
    image: kube-nsq:1
    imagePullPolicy: IfNotPresent
    lifecycle:
      postStart:
        exec:
          command:
          - /usr/local/bin/nsq-operator
          - probe
          - --port=4151
          - --timeout=5m
    livenessProbe:
      exec:
        command:
        - /usr/local/bin/nsq-operator
        - probe
        - --port=4151
        - --timeout=4s
      failureThreshold: 6
      periodSeconds: 10
      timeoutSeconds: 5
    name: nsqd
    ports:
    - containerPort: 4150
      name: nsq-tcp
      protocol: TCP
    - containerPort: 4151
      name: nsq-http
      protocol: TCP
    - containerPort: 4153
      name: nsq-link
      protocol: TCP
    resources:
      limits:
        memory: 128Mi
      requests:
        cpu: 10m
        memory: 16Mi
    restartPolicy: Always
    securityContext:
      allowPrivilegeEscalation: false
      capabilities:
        drop:
        - ALL
      readOnlyRootFilesystem: true
      runAsGroup: 65532
      runAsNonRoot: true
      runAsUser: 65532
      seccompProfile:
        type: RuntimeDefault
    terminationMessagePolicy: FallbackToLogsOnError
    volumeMounts:
    - mountPath: /data
      name: nsq-data
      readOnly: false
    - mountPath: /etc/kube-nsq/link
      name: nsq-link
      readOnly: true
    - mountPath: /var/run/secrets/kubernetes.io/serviceaccount
      name: nsq-no-token
      readOnly: true
  - name: migrate
  volumes:
  - emptyDir: {}
    name: linkerd-proxy-init-xtables-lock
  - emptyDir:
      medium: Memory
    name: linkerd-identity-end-entity
  - emptyDir:
      sizeLimit: '1409286144'
    name: nsq-data
  - emptyDir: {}
    name: nsq-no-token
  - name: nsq-link
    secret:
      secretName: main-sidecars
