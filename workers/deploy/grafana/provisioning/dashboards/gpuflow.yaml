apiVersion: 1
providers:
  - name: gpuflow
    type: file
    options: { path: /etc/grafana/boards }
