groups:
  - name: gpuflow
    rules:
      - alert: GpuflowSchedulerDown
        expr: up{job="gpuflow"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: The scheduler at {{ $labels.instance }} does not answer.

      - alert: GpuflowWorkersKeepDying
        expr: increase(gpuflow_recoveries_total[30m]) > 2.5
        labels: { severity: warning }
        annotations:
          summary: Jobs have recovered from three lost workers or more in half an hour.

      - alert: GpuflowJobStalled
        expr: gpuflow_job_iterations == gpuflow_job_iterations offset 5m
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The oldest running job has made no iteration for 15 minutes.

      - alert: GpuflowJobSilent
        expr: gpuflow_job_silent_seconds > 30
        labels: { severity: warning }
        annotations:
          summary: A worker of the oldest running job has not been heard from for half a minute.

      - alert: GpuflowJobEndedBadly
        expr: increase(gpuflow_jobs_ended_total{outcome=~"failed|diverged"}[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: A job has {{ $labels.outcome }} in the last ten minutes.

      # Matrices are left out, since they are evicted to make room.
      - alert: GpuflowMemoryNearlyFull
        expr: (gpuflow_array_bytes + gpuflow_working_bytes) / (gpuflow_budget_bytes > 0) > 0.9
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Arrays fill over 90% of the budget of {{ $labels.worker }}.

      - alert: GpuflowMatricesThrash
        expr: rate(gpuflow_matrix_misses_total[5m]) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Worker {{ $labels.worker }} keeps rebuilding evicted matrices.
