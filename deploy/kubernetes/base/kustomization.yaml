apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployment.yaml, service.yaml, scaling.yaml, monitor.yaml]
labels:
  - pairs: {app.kubernetes.io/name: clickscore}
    includeSelectors: true
configMapGenerator:
  - name: clickscore
    literals:
      - CLICKSCORE_REPOSITORY=s3://your-bucket/models
      - CLICKSCORE_REDIS=redis://redis:6379
      - CLICKSCORE_DRAIN_SECONDS=10
