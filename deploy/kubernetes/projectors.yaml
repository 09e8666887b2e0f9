# The processes that keep files, each on a volume of its own. All can be rebuilt but the notary's.
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: traces}
spec:
  replicas: 1
  serviceName: traces
  selector: {matchLabels: {app.kubernetes.io/name: traces}}
  template:
    metadata:
      labels: {app.kubernetes.io/name: traces, app.kubernetes.io/part-of: attestream}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        {runAsNonRoot: true, runAsUser: 10001, runAsGroup: 10001, fsGroup: 10001,
         fsGroupChangePolicy: OnRootMismatch, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: traces
          image: attestream:0.1.0
          args: [serve, traces]
          envFrom: [{configMapRef: {name: attestream}}]
          ports: [{name: probes, containerPort: 8421}]
          startupProbe: {httpGet: {path: /healthz, port: probes}, periodSeconds: 2, failureThreshold: 150}
          livenessProbe: {httpGet: {path: /healthz, port: probes}, timeoutSeconds: 5, failureThreshold: 12}
          readinessProbe: {httpGet: {path: /readyz, port: probes}, timeoutSeconds: 5, periodSeconds: 5}
          resources: {requests: {cpu: 100m, memory: 256Mi}, limits: {memory: 1Gi}}
          securityContext:
            {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: keys, mountPath: /etc/attestream, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: home, mountPath: /var/lib/attestream}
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
  volumeClaimTemplates:
    - metadata: {name: home}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 10Gi}}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: lineage}
spec:
  replicas: 1
  serviceName: lineage
  selector: {matchLabels: {app.kubernetes.io/name: lineage}}
  template:
    metadata:
      labels: {app.kubernetes.io/name: lineage, app.kubernetes.io/part-of: attestream}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        {runAsNonRoot: true, runAsUser: 10001, runAsGroup: 10001, fsGroup: 10001,
         fsGroupChangePolicy: OnRootMismatch, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: lineage
          image: attestream:0.1.0
          args: [serve, lineage]
          envFrom: [{configMapRef: {name: attestream}}]
          ports: [{name: probes, containerPort: 8421}]
          startupProbe: {httpGet: {path: /healthz, port: probes}, periodSeconds: 2, failureThreshold: 150}
          livenessProbe: {httpGet: {path: /healthz, port: probes}, timeoutSeconds: 5, failureThreshold: 12}
          readinessProbe: {httpGet: {path: /readyz, port: probes}, timeoutSeconds: 5, periodSeconds: 5}
          resources: {requests: {cpu: 100m, memory: 256Mi}, limits: {memory: 1Gi}}
          securityContext:
            {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: keys, mountPath: /etc/attestream, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: home, mountPath: /var/lib/attestream}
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
  volumeClaimTemplates:
    - metadata: {name: home}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 10Gi}}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: axes}
spec:
  replicas: 1
  serviceName: axes
  selector: {matchLabels: {app.kubernetes.io/name: axes}}
  template:
    metadata:
      labels: {app.kubernetes.io/name: axes, app.kubernetes.io/part-of: attestream}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        {runAsNonRoot: true, runAsUser: 10001, runAsGroup: 10001, fsGroup: 10001,
         fsGroupChangePolicy: OnRootMismatch, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: axes
          image: attestream:0.1.0
          args: [serve, axes]
          envFrom: [{configMapRef: {name: attestream}}]
          ports: [{name: probes, containerPort: 8421}]
          startupProbe: {httpGet: {path: /healthz, port: probes}, periodSeconds: 2, failureThreshold: 150}
          livenessProbe: {httpGet: {path: /healthz, port: probes}, timeoutSeconds: 5, failureThreshold: 12}
          readinessProbe: {httpGet: {path: /readyz, port: probes}, timeoutSeconds: 5, periodSeconds: 5}
          resources: {requests: {cpu: 100m, memory: 256Mi}, limits: {memory: 1Gi}}
          securityContext:
            {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: keys, mountPath: /etc/attestream, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: home, mountPath: /var/lib/attestream}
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
  volumeClaimTemplates:
    - metadata: {name: home}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 10Gi}}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: shared-projectors}
spec:
  replicas: 1
  serviceName: shared-projectors
  selector: {matchLabels: {app.kubernetes.io/name: shared-projectors}}
  template:
    metadata:
      labels: {app.kubernetes.io/name: shared-projectors, app.kubernetes.io/part-of: attestream}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        {runAsNonRoot: true, runAsUser: 10001, runAsGroup: 10001, fsGroup: 10001,
         fsGroupChangePolicy: OnRootMismatch, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: shared-projectors
          image: attestream:0.1.0
          args: [serve, tracking, knowledge, supervisor, attachments]
          envFrom: [{configMapRef: {name: attestream}}]
          ports: [{name: probes, containerPort: 8421}]
          startupProbe: {httpGet: {path: /healthz, port: probes}, periodSeconds: 2, failureThreshold: 150}
          livenessProbe: {httpGet: {path: /healthz, port: probes}, timeoutSeconds: 5, failureThreshold: 12}
          readinessProbe: {httpGet: {path: /readyz, port: probes}, timeoutSeconds: 5, periodSeconds: 5}
          resources: {requests: {cpu: 100m, memory: 256Mi}, limits: {memory: 1Gi}}
          securityContext:
            {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: keys, mountPath: /etc/attestream, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: home, mountPath: /var/lib/attestream}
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
  volumeClaimTemplates:
    - metadata: {name: home}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 10Gi}}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: notary}
spec:
  replicas: 1
  serviceName: notary
  selector: {matchLabels: {app.kubernetes.io/name: notary}}
  template:
    metadata:
      labels: {app.kubernetes.io/name: notary, app.kubernetes.io/part-of: attestream}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        {runAsNonRoot: true, runAsUser: 10001, runAsGroup: 10001, fsGroup: 10001,
         fsGroupChangePolicy: OnRootMismatch, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: notary
          image: attestream:0.1.0
          args: [serve, notary]
          envFrom: [{configMapRef: {name: attestream}}]
          ports: [{name: probes, containerPort: 8421}]
          startupProbe: {httpGet: {path: /healthz, port: probes}, periodSeconds: 2, failureThreshold: 150}
          livenessProbe: {httpGet: {path: /healthz, port: probes}, timeoutSeconds: 5, failureThreshold: 12}
          readinessProbe: {httpGet: {path: /readyz, port: probes}, timeoutSeconds: 5, periodSeconds: 5}
          resources: {requests: {cpu: 100m, memory: 256Mi}, limits: {memory: 1Gi}}
          securityContext:
            {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: keys, mountPath: /etc/attestream, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: home, mountPath: /var/lib/attestream}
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
  volumeClaimTemplates:
    - metadata: {name: home}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 10Gi}}}
