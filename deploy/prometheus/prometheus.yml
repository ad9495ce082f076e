global:
  scrape_interval: 5s
  evaluation_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: clickscore
    static_configs:
      - targets: ["clickscore:8000"]
  - job_name: clickscore-gpu  # by DNS, so that it is no target while its profile is off
    dns_sd_configs:
      - {names: [clickscore-gpu], type: A, port: 8000}
