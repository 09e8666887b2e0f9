apiVersion: v1
kind: ConfigMap
metadata: {name: attestream}
data:
  ATTESTREAM_HOME: /var/lib/attestream
  ATTESTREAM_NATS_URL: tls://nats-0.nats:4222,tls://nats-1.nats:4222,tls://nats-2.nats:4222
  ATTESTREAM_NATS_CREDENTIALS: /etc/attestream/key.nk
  ATTESTREAM_NATS_CA: /etc/attestream/ca.crt
  ATTESTREAM_REPLICAS: "3"
  ATTESTREAM_LOG_FORMAT: json
  ATTESTREAM_PROBE_HOST: 0.0.0.0
  ATTESTREAM_PROBE_PORT: "8421"
  # For webhooks: where their links lead, and the private networks that they may reach.
  # ATTESTREAM_PUBLIC_URL: https://attestream.example
  # ATTESTREAM_WEBHOOK_NETWORKS: 10.20.0.0/16
