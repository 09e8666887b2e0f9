# The only pod with the admin's key. It removes itself, so the next `apply` runs it again, which is harmless.
apiVersion: batch/v1
kind: Job
metadata: {name: setup}
spec:
  ttlSecondsAfterFinished: 300
  template:
    metadata:
      labels: {app.kubernetes.io/name: setup, app.kubernetes.io/part-of: attestream}
    spec:
      restartPolicy: OnFailure
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        {runAsNonRoot: true, runAsUser: 10001, runAsGroup: 10001, fsGroup: 10001,
         fsGroupChangePolicy: OnRootMismatch, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: setup
          image: attestream:0.1.0
          args: [broker, setup, --wait=300]
          envFrom: [{configMapRef: {name: attestream}}]
          resources: {requests: {cpu: 100m, memory: 128Mi}, limits: {memory: 256Mi}}
          securityContext:
            {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: keys, mountPath: /etc/attestream, readOnly: true}
      volumes:
        - name: keys
          projected:
            defaultMode: 288  # 0440
            sources:
              - secret: {name: attestream-admin, items: [{key: admin.nk, path: key.nk}]}
              - secret: {name: nats-tls, items: [{key: ca.crt, path: ca.crt}]}
