metadata:
  annotations:
    cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes: nsq-data,nsq-no-token
    istio.io/rev: default
    kubectl.kubernetes.io/default-container: app
  labels:
    kube-nsq.dev/cluster: main
    kube-nsq.dev/cluster-namespace: shop
    security.istio.io/tlsMode: istio
spec:
  containers:
  - livenessProbe:
      httpGet:
        path: /app-health/app/livez
        port: 15020
    name: app
    resources:
      limits:
        cpu: '1'
        memory: 1Gi
      requests:
        cpu: '1'
        memory: 1Gi
  imagePullSecrets:
  - name: pull
  initContainers:
  - args:
    - istio-iptables
    - -u
    - '1337'
    name: istio-init
    resources:
      limits:
        cpu: 100m
        memory: 128Mi
      requests:
        cpu: 100m
        memory: 128Mi
  - name: istio-proxy
    ports:
    - containerPort: 15090
      name: http-envoy-prom
      protocol: TCP
    resources:
      limits:
        cpu: 100m
        memory: 128Mi
      requests:
        cpu: 100m
        memory: 128Mi
    restartPolicy: Always
    securityContext:
      runAsUser: 1337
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
        cpu: 200m
        memory: 128Mi
      requests:
        cpu: 200m
        memory: 128Mi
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
    resources:
      limits:
        cpu: '1'
        memory: '1073741824'
      requests:
        cpu: '1'
        memory: 1Gi
  volumes:
  - emptyDir:
      medium: Memory
    name: istio-envoy
  - emptyDir: {}
    name: istio-data
  - emptyDir:
      sizeLimit: '1409286144'
    name: nsq-data
  - emptyDir: {}
    name: nsq-no-token
  - name: nsq-link
    secret:
      secretName: main-sidecars
