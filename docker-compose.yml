# `docker compose up` serves models/ on http://127.0.0.1:8000. docs/deployment.md says how to bring your own data.
name: clickscore

x-redis-client: &redis-client
  environment:
    CLICKSCORE_REDIS: redis://redis:6379
  depends_on:
    redis: {condition: service_healthy}

x-serving: &serving
  <<: *redis-client
  entrypoint: [sh, /demo/entrypoint.sh]
  command: [serve]
  volumes: [./models:/models:ro, ./deploy/demo:/demo:ro]
  read_only: true
  tmpfs: [/tmp]
  restart: unless-stopped
  stop_grace_period: 30s

services:
  clickscore:
    <<: *serving
    build: {context: ., target: serve}
    ports: ["127.0.0.1:8000:8000"]

  clickscore-gpu:
    <<: *serving
    profiles: [gpu]
    build: {context: ., target: serve-gpu}
    ports: ["127.0.0.1:8001:8000"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  train:
    profiles: [train]
    build: {context: ., target: train}
    user: "${TRAIN_USER:-1000:1000}"  # so that new versions belong to you
    volumes: [./models:/models, "${TRAIN_DATA:-./training/configs}:/data:ro"]

  features:
    <<: *redis-client
    profiles: [features]
    build: {context: ., target: serve}
    entrypoint: [clickscore, features]
    user: "${TRAIN_USER:-1000:1000}"  # so that it can read your files
    working_dir: /data
    volumes: ["${TRAIN_DATA:-./training/configs}:/data:ro"]
    healthcheck: {disable: true}

  redis:
    image: redis:7.4-alpine
    command: [redis-server, --appendonly, "yes"]
    volumes: [redis:/data]
    restart: unless-stopped
    healthcheck: {test: [CMD, redis-cli, ping], interval: 1s, retries: 30}

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: [./deploy/prometheus:/etc/prometheus:ro]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:  # anyone on this machine may look, and nobody may log in
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /dashboards/clickscore.json
    volumes:
      - ./deploy/grafana/datasource.yml:/etc/grafana/provisioning/datasources/clickscore.yml:ro
      - ./deploy/grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/clickscore.yml:ro
      - ./deploy/grafana/clickscore.json:/dashboards/clickscore.json:ro
    restart: unless-stopped

volumes:
  redis:
