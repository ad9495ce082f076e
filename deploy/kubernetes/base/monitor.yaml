# Needs the Prometheus Operator. With CLICKSCORE_TOKEN set, give the endpoint an `authorization`.
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {name: clickscore}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: clickscore}
  endpoints: [{port: http, path: /metrics, interval: 15s}]
