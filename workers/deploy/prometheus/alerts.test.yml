# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="gpuflow", instance="a"}', values: 1x10 0x20 }
      - { series: gpuflow_recoveries_total, values: 0x10 1 2 3x18 }
      - { series: gpuflow_job_iterations, values: 0+100x10 1000x20 }
      - { series: gpuflow_job_silent_seconds, values: 0x28 5 65 }
      - { series: 'gpuflow_jobs_ended_total{outcome="diverged"}', values: 0x25 1x5 }
      - { series: 'gpuflow_jobs_ended_total{outcome="done"}', values: 0+9x30 }
      - { series: 'gpuflow_array_bytes{worker="w"}', values: 10x10 90x20 }
      - { series: 'gpuflow_working_bytes{worker="w"}', values: 5x31 }
      - { series: 'gpuflow_budget_bytes{worker="w"}', values: 100x31 }
      - { series: 'gpuflow_matrix_misses_total{worker="w"}', values: 0x10 0+60x20 }
    promql_expr_test:
      - { expr: 'ALERTS', eval_time: 10m, exp_samples: [] }
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{ labels: "{}", value: 7 }]
