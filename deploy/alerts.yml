# Prometheus alert rules. The thresholds are starting points: set them from what shadow mode showed.
groups:
  - name: qcfuse
    rules:
      - alert: QCFuseAnswersDiverge
        expr: >
          sum(increase(qcfuse_audit_divergence_sum[1h])) / sum(increase(qcfuse_audit_divergence_count[1h])) > 0.1
          and sum(increase(qcfuse_audit_divergence_count[1h])) >= 20
        for: 15m
        annotations:
          summary: Fused answers diverge from full prefill's. Raise the ratio, or run `qcfuse rollout 0`.
      - alert: QCFuseSlowerThanExact
        expr: >
          sum(rate(qcfuse_rollout_ttft_seconds_sum{side="fused"}[30m]))
          / sum(rate(qcfuse_rollout_ttft_seconds_count{side="fused"}[30m]))
          > 1.1 * sum(rate(qcfuse_rollout_ttft_seconds_sum{side="exact"}[30m]))
          / sum(rate(qcfuse_rollout_ttft_seconds_count{side="exact"}[30m]))
        for: 30m
        annotations:
          summary: The canary's first tokens come later than those of the exact side.
      - alert: QCFuseCacheMisses
        expr: sum(rate(qcfuse_chunk_misses_total[1h])) > sum(rate(qcfuse_chunk_hits_total[1h]))
        for: 1h
        annotations:
          summary: Most passages have no cached KV. Look at the disk budget.
