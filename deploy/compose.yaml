# Three NATS servers and the services in containers, on one machine. See docs/operating.md.
name: attestream

x-attestream: &attestream
  image: attestream:0.1.0
  pull_policy: never  # `configure` builds it
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-environment: &environment
  ATTESTREAM_HOME: /var/lib/attestream
  ATTESTREAM_NATS_URL: nats://nats-0:4222,nats://nats-1:4222,nats://nats-2:4222
  ATTESTREAM_NATS_CREDENTIALS: /etc/attestream/services/services.nk
  ATTESTREAM_REPLICAS: "3"
  ATTESTREAM_LOG_FORMAT: json
  ATTESTREAM_PROBE_PORT: "8421"

x-service: &service
  <<: *attestream
  environment: *environment
  depends_on:
    setup: {condition: service_completed_successfully}
  restart: unless-stopped
  stop_grace_period: 30s
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8421/readyz')"]
    interval: 10s
    timeout: 5s
    start_period: 5m

x-key: &key services-key:/etc/attestream/services:ro

# `servers` covers no folder of this image: an empty volume takes that folder's files and owner, and `configure`
# could not write to it. To reload, run `docker compose exec nats-0 kill -HUP 1` for each server.
# `docker compose kill`, with any signal, turns off a container's restarts.
x-nats: &nats
  image: nats:2.15.1-alpine
  depends_on:
    configure: {condition: service_completed_successfully}
  restart: unless-stopped
  stop_grace_period: 60s
  read_only: true
  cap_drop: [ALL]
  cap_add: [DAC_READ_SEARCH]  # to read the configuration, which is private to the user who wrote it
  security_opt: ["no-new-privileges:true"]
  healthcheck:
    test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz?js-server-only=true"]
    interval: 10s
    timeout: 5s
    start_period: 5m

services:
  configure:
    <<: *attestream
    build: {context: .., dockerfile: deploy/Dockerfile}
    pull_policy: build
    network_mode: none
    command:
      - broker
      - config
      - /etc/attestream
      - --node=nats-0
      - --node=nats-1
      - --node=nats-2
      - --tenant=default  # one line for each tenant
    volumes:
      - servers:/etc/attestream/servers
      - services-key:/etc/attestream/services
      - admin-keys:/etc/attestream/admin
      - tenant-keys:/etc/attestream/tenants

  nats-0:
    <<: *nats
    command: [nats-server, --config, /etc/attestream/servers/nats-0.conf]
    volumes: ["servers:/etc/attestream/servers:ro", "nats-0:/var/lib/nats"]
    ports: ["127.0.0.1:4222:4222"]
  nats-1:
    <<: *nats
    command: [nats-server, --config, /etc/attestream/servers/nats-1.conf]
    volumes: ["servers:/etc/attestream/servers:ro", "nats-1:/var/lib/nats"]
    ports: ["127.0.0.1:4223:4222"]
  nats-2:
    <<: *nats
    command: [nats-server, --config, /etc/attestream/servers/nats-2.conf]
    volumes: ["servers:/etc/attestream/servers:ro", "nats-2:/var/lib/nats"]
    ports: ["127.0.0.1:4224:4222"]

  setup:
    <<: *attestream
    command: [broker, setup, --wait=300]
    environment:
      <<: *environment
      ATTESTREAM_NATS_CREDENTIALS: /etc/attestream/admin/admin.nk
    volumes: ["admin-keys:/etc/attestream/admin:ro"]
    depends_on: [nats-0, nats-1, nats-2]

  gateway:
    <<: *service
    # It speaks plain HTTP, and its ports are published on loopback alone. Other machines need a proxy with TLS.
    command: [serve, gateway, --auth, --host=0.0.0.0, --behind-tls-proxy, --grpc-port=4317]
    volumes: [*key]
    ports: ["127.0.0.1:8420:8420", "127.0.0.1:4317:4317"]
  ledger:
    <<: *service
    command: [serve, ledger]
    volumes: [*key]
  traces:
    <<: *service
    command: [serve, traces]
    volumes: [*key, "traces:/var/lib/attestream"]
  lineage:
    <<: *service
    command: [serve, lineage]
    volumes: [*key, "lineage:/var/lib/attestream"]
  axes:
    <<: *service
    command: [serve, axes]
    volumes: [*key, "axes:/var/lib/attestream"]
  shared-projectors:
    <<: *service
    command: [serve, tracking, knowledge, supervisor, attachments]
    volumes: [*key, "shared-projectors:/var/lib/attestream"]
  notary:
    <<: *service
    command: [serve, notary]
    volumes: [*key, "notary:/var/lib/attestream"]

volumes:
  servers:
  services-key:
  admin-keys:
  tenant-keys:
  nats-0:
  nats-1:
  nats-2:
  traces:
  lineage:
  axes:
  shared-projectors:
  notary:
