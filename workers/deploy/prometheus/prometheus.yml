global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # The scheduler reports for all its workers.
  - job_name: gpuflow
    static_configs:
      - targets: ["scheduler:8787"]
