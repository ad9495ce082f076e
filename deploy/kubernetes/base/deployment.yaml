apiVersion: apps/v1
kind: Deployment
metadata: {name: clickscore}
spec:
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  template:
    spec:
      enableServiceLinks: false  # a Service named clickscore would inject CLICKSCORE_PORT=tcp://...
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: clickscore}
      containers:
        - name: clickscore
          image: clickscore:serve
          ports: [{name: http, containerPort: 8000}]
          envFrom:
            - configMapRef: {name: clickscore}
            - secretRef: {name: clickscore, optional: true}  # CLICKSCORE_TOKEN, a Redis URL with a password, AWS_*
          resources:  # one worker on one core; add replicas, not workers
            requests: {cpu: "1", memory: 1536Mi}
            limits: {cpu: "1", memory: 1536Mi}
          startupProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 2, failureThreshold: 150}
          readinessProbe: {httpGet: {path: /readyz, port: http}, periodSeconds: 2, failureThreshold: 2}
          livenessProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 10, timeoutSeconds: 5}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts: [{name: copies, mountPath: /tmp}]
      volumes:
        - {name: copies, emptyDir: {}}  # private copies of the loaded versions
