# It holds no state, and speaks plain HTTP: put an Ingress with TLS in front of the Service.
apiVersion: apps/v1
kind: Deployment
metadata: {name: gateway}
spec:
  replicas: 2
  selector: {matchLabels: {app.kubernetes.io/name: gateway}}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gateway, app.kubernetes.io/part-of: attestream}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        {runAsNonRoot: true, runAsUser: 10001, runAsGroup: 10001, fsGroup: 10001,
         fsGroupChangePolicy: OnRootMismatch, seccompProfile: {type: RuntimeDefault}}
      topologySpreadConstraints:
        - {maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: ScheduleAnyway,
           labelSelector: {matchLabels: {app.kubernetes.io/name: gateway}}}
      containers:
        - name: gateway
          image: attestream:0.1.0
          args: [serve, gateway, --auth, --host=0.0.0.0, --behind-tls-proxy, --grpc-port=4317]
          envFrom: [{configMapRef: {name: attestream}}]
          ports:
            - {name: http, containerPort: 8420}
            - {name: otlp-grpc, containerPort: 4317}
            - {name: probes, containerPort: 8421}
          startupProbe: {httpGet: {path: /healthz, port: probes}, periodSeconds: 2, failureThreshold: 150}
          livenessProbe: {httpGet: {path: /healthz, port: probes}, timeoutSeconds: 5, failureThreshold: 12}
          readinessProbe: {httpGet: {path: /readyz, port: probes}, timeoutSeconds: 5, periodSeconds: 5}
          # Requests go on arriving until the Service has dropped this pod.
          lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}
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
              - secret: {name: attestream-services, items: [{key: services.nk, path: key.nk}]}
              - secret: {name: nats-tls, items: [{key: ca.crt, path: ca.crt}]}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: gateway}
spec:
  maxUnavailable: 1
  selector: {matchLabels: {app.kubernetes.io/name: gateway}}
---
apiVersion: v1
kind: Service
metadata: {name: gateway}
spec:
  selector: {app.kubernetes.io/name: gateway}
  ports:
    - {name: http, port: 8420, targetPort: http}
    - {name: otlp-grpc, port: 4317, targetPort: otlp-grpc, appProtocol: kubernetes.io/h2c}
---
# Nothing else of the services is open to other pods: a probe's answer may name a namespace. A node always
# reaches its own pods, so the kubelet's probes pass.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: services}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: attestream}
    matchExpressions: [{key: app.kubernetes.io/name, operator: NotIn, values: [nats]}]
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8420}, {port: 4317}]
