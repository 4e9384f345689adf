# Prometheus alert rules. They expect a scrape job called "respool".
groups:
  - name: respool
    rules:
      - alert: RespoolDown
        expr: up{job="respool"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: The relay on {{ $labels.instance }} is not answering.
      - alert: RespoolRefusesMail
        expr: respool_repository_up == 0 or respool_disk_low == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The repository cannot be written, or its disk is nearly full. Run `respool status`.
      - alert: RespoolStuck
        expr: respool_health{state="stuck"} == 1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: A processor gets no mail through. Run `respool status`.
      - alert: RespoolCertificateEnds
        expr: respool_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        labels: { severity: warning }
        annotations:
          summary: A listener's certificate ends in {{ $value | humanizeDuration }}.
      - alert: RespoolNeedsOperator
        expr: respool_destinations_failing{fault=~"setup|quota"} > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: A destination has a {{ $labels.fault }} fault. Run `respool status`.
      - alert: RespoolMailIsOld
        expr: respool_oldest_message_age_seconds > 4 * 3600
        labels: { severity: warning }
        annotations:
          summary: Mail has waited for {{ $value | humanizeDuration }}. Run `respool status`.
      - alert: RespoolQueueGrows
        expr: respool_queue_depth > 1000 and deriv(respool_queue_depth[15m]) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Mail comes in faster than it goes out.
      - alert: RespoolGivesUpOften
        expr: >-
          increase(respool_recipients_total{outcome="failed"}[1h]) > 10
          and increase(respool_recipients_total{outcome="failed"}[1h])
          > ignoring(outcome) 0.05 * increase(respool_recipients_total{outcome="delivered"}[1h])
        labels: { severity: warning }
        annotations:
          summary: More than one recipient in twenty is given up. Run `respool dead list`.
