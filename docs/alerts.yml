# Prometheus rules for `hangdog run --metrics FILE`. Add this file to `rule_files`.
groups:
  - name: hangdog
    rules:
      - alert: TrainingHung
        expr: max by (run) (hangdog_state{state="hung"}) == 1
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.run }} is hung. `hangdog status` names the cause."
      - alert: TrainingLikelyHung
        expr: max by (run) (hangdog_likely_hung) == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.run }} is likely hung. `hangdog status` names the cause."
      - alert: TrainingStalled
        expr: max by (run) (hangdog_state{state="stalled"}) == 1 unless max by (run) (hangdog_likely_hung) == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.run }} has been stalled for 10 minutes."
      # The file outlives a supervisor that was killed, and would go on saying "running".
      - alert: HangdogSilent
        expr: |
          time() - hangdog_written_timestamp_seconds > 300
          unless on (run, node) hangdog_state{state=~"finished|crashed|killed|stopped"} == 1
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.run }} has not been watched on {{ $labels.node }} for 5 minutes."
