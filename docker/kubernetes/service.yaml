# Headless, because a cluster IP would pin each gRPC connection to one replica. `Client("unspool:8001")` resolves the
# name to every ready replica and takes them in turn.
apiVersion: v1
kind: Service
metadata:
  name: unspool
  labels: {app.kubernetes.io/name: unspool}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: unspool}
  ports:
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: grpc}
    - {name: metrics, port: 8002, targetPort: metrics}
---
apiVersion: v1
kind: Service
metadata:
  name: unspool-http
  labels: {app.kubernetes.io/name: unspool}
spec:
  selector: {app.kubernetes.io/name: unspool}
  ports:
    - {name: http, port: 8000, targetPort: http}
