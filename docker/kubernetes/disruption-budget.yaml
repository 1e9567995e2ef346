apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: unspool
  labels: {app.kubernetes.io/name: unspool}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: unspool}
