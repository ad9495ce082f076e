apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
images: [{name: clickscore, newTag: serve-gpu}]
patches:
  - patch: |-
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: clickscore}
      spec:
        template:
          spec:
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: clickscore
                resources:
                  requests: {memory: 6Gi}
                  limits: {memory: 6Gi, nvidia.com/gpu: 1}
