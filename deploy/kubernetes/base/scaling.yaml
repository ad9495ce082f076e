apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: clickscore}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: clickscore}
  minReplicas: 2
  maxReplicas: 50
  metrics:
    - type: Resource
      resource: {name: cpu, target: {type: Utilization, averageUtilization: 50}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: clickscore}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: clickscore}
