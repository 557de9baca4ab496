# A cluster on one machine. Choose one kind of worker, with or without the monitoring:
#   docker compose --profile gpu --profile monitoring up --build
#   docker compose --profile cpu up --build
# Whoever reaches port 8786 can run code in the containers, so ports are published on loopback.
name: gpuflow

x-build: &build
  context: ../..
  dockerfile: workers/deploy/Dockerfile
  args: { EXTRA: "" }

x-worker: &worker
  init: true
  restart: unless-stopped
  shm_size: 16gb # only a limit; NCCL needs 1.08 GB for 8 GPUs that lack peer access
  volumes: ["kernels:/home/gpuflow"]
  depends_on:
    scheduler: { condition: service_healthy }

services:
  scheduler:
    build: *build
    init: true
    restart: unless-stopped
    command: [dask, scheduler, --preload, gpuflow.dashboard.preload]
    ports: ["127.0.0.1:8786:8786", "127.0.0.1:8787:8787"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8787/health')"]
      interval: 5s
      start_period: 30s

  # One worker for each GPU.
  gpu-workers:
    <<: *worker
    profiles: [gpu]
    build:
      <<: *build
      args: { EXTRA: "${GPUFLOW_EXTRA:-cu13}" }
    command: [dask, cuda, worker, "tcp://scheduler:8786", --no-dashboard]
    ulimits: { memlock: -1 }
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

  # In one container, so that they share its /dev/shm.
  cpu-workers:
    <<: *worker
    profiles: [cpu]
    build: *build
    command:
      [dask, worker, "tcp://scheduler:8786", --no-dashboard, --nworkers, "${GPUFLOW_WORKERS:-2}"]

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    volumes: ["./prometheus:/etc/prometheus:ro", "metrics:/prometheus"]
    ports: ["127.0.0.1:9090:9090"]

  # It has no accounts: anyone who reaches it can look, and nobody can edit.
  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/boards/gpuflow.json
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/boards:/etc/grafana/boards:ro
    ports: ["127.0.0.1:3000:3000"]

volumes:
  kernels:
  metrics:
