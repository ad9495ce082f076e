# `docker compose up` serves the demo model on http://127.0.0.1:8000. docs/deployment.md has the profiles.
name: clickscore

x-serving: &serving
  environment:
    CLICKSCORE_REDIS: redis://redis:6379
  volumes: [./models:/models:ro]
  read_only: true
  tmpfs: [/tmp]
  restart: unless-stopped
  stop_grace_period: 30s
  depends_on:
    load-users: {condition: service_completed_successfully}
    load-ads: {condition: service_completed_successfully}

x-loading: &loading
  build: {context: ., target: serve}
  environment:
    CLICKSCORE_REDIS: redis://redis:6379
  volumes: [./deploy/demo:/demo:ro]
  healthcheck: {disable: true}
  depends_on:
    redis: {condition: service_healthy}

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

  load-users:
    <<: *loading
    command: [features, load, user, /demo/users.csv, --key, user_id]

  load-ads:
    <<: *loading
    command: [features, load, ad, /demo/ads.csv, --key, ad_id]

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
