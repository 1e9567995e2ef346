apiVersion: apps/v1
kind: Deployment
metadata:
  name: unspool
  labels: {app.kubernetes.io/name: unspool}
spec:
  replicas: 2
  # Replace one replica at a time, without needing a spare GPU.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: unspool}
  template:
    metadata:
      labels: {app.kubernetes.io/name: unspool}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8002"
        prometheus.io/path: /metrics
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: unspool
          image: unspool:0.2.0
          # A limit on the age of connections makes gRPC clients look up new replicas.
          args: [--drain-seconds=25, --, --grpc-max-connection-age=300000, --grpc-max-connection-age-grace=600000]
          env:
            - name: UNSPOOL_SECRET
              valueFrom:
                secretKeyRef: {name: unspool, key: secret}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          # Memory includes what is used of /dev/shm.
          resources:
            requests: {cpu: "4", memory: 32Gi, nvidia.com/gpu: "1"}
            limits: {memory: 32Gi, nvidia.com/gpu: "1"}
          # A new pod builds its engines before it listens.
          startupProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 5
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          # Keep serving until the Service has stopped sending requests here.
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: cache, mountPath: /var/cache/unspool}
      volumes:
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 16Gi}
        - name: cache
          emptyDir: {}
