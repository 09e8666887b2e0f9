# It holds no state: add replicas freely.
apiVersion: apps/v1
kind: Deployment
metadata: {name: ledger}
spec:
  replicas: 2
  selector: {matchLabels: {app.kubernetes.io/name: ledger}}
  template:
    metadata:
      labels: {app.kubernetes.io/name: ledger, app.kubernetes.io/part-of: attestream}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        {runAsNonRoot: true, runAsUser: 10001, runAsGroup: 10001, fsGroup: 10001,
         fsGroupChangePolicy: OnRootMismatch, seccompProfile: {type: RuntimeDefault}}
      topologySpreadConstraints:
        - {maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: ScheduleAnyway,
           labelSelector: {matchLabels: {app.kubernetes.io/name: ledger}}}
      containers:
        - name: ledger
          image: attestream:0.1.0
          args: [serve, ledger]
          envFrom: [{configMapRef: {name: attestream}}]
          ports: [{name: probes, containerPort: 8421}]
          startupProbe: {httpGet: {path: /healthz, port: probes}, periodSeconds: 2, failureThreshold: 150}
          livenessProbe: {httpGet: {path: /healthz, port: probes}, timeoutSeconds: 5, failureThreshold: 12}
          readinessProbe: {httpGet: {path: /readyz, port: probes}, timeoutSeconds: 5, periodSeconds: 5}
          resources: {requests: {cpu: 500m, memory: 256Mi}, limits: {memory: 2Gi}}
          securityContext:
            {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: keys, mountPath: /etc/attestream, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
        - name: keys
          projected:
            defaultMode: 288  # 0440
            sources:
              - secret:
                  name: attestream-services
                  items: [{key: services.nk, path: key.nk}, {key: content.key, path: content.key}]
              - secret: {name: nats-tls, items: [{key: ca.crt, path: ca.crt}]}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: ledger}
spec:
  maxUnavailable: 1
  selector: {matchLabels: {app.kubernetes.io/name: ledger}}
