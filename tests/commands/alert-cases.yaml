rule_files: [../../charts/kvroute/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'kvroute_workers{namespace="n", model="asleep", state="ready"}', values: 0x20}
      - {series: 'kvroute_queued_requests{namespace="n", model="asleep"}', values: 0x20}
      - {series: 'kvroute_workers{namespace="n", model="stuck", state="ready"}', values: 0x20}
      - {series: 'kvroute_queued_requests{namespace="n", model="stuck"}', values: 3x20}
      - {series: 'kvroute_requests_total{namespace="n", model="stuck", outcome="failed"}', values: 0+5x20}
      - {series: 'kvroute_requests_total{namespace="n", model="well", outcome="failed"}', values: 0+1x20}
      - {series: 'kvroute_requests_total{namespace="n", model="well", outcome="ok"}', values: 0+900x20}
      - {series: 'kvroute_cache_routing_ok{namespace="n", model="well", reason="Exact"}', values: 1x20}
      - {series: 'kvroute_cache_routing_ok{namespace="n", model="off", reason="EventsOff"}', values: 0x20}
      - {series: 'kvroute_cache_room_ok{namespace="n", model="well", reason="Enough"}', values: 1x20}
      - {series: 'kvroute_cache_room_ok{namespace="n", model="tight", reason="Outgrown"}', values: 0x20}
      - {series: 'kvroute_workers{namespace="n", model="well", state="unhealthy"}', values: 0x20}
      - {series: 'kvroute_workers{namespace="n", model="sick", state="unhealthy"}', values: 1x20}
      - {series: 'kvroute_credentials_ok{namespace="n", model="well", reason="Valid"}', values: 1x20}
      - {series: 'kvroute_credentials_ok{namespace="n", model="locked", reason="EngineKeyRefused"}', values: 0x20}
      - {series: 'kvroute_requests_total{namespace="n", model="slow", outcome="ok"}', values: 0+60x20}
      - {series: 'kvroute_queue_wait_seconds_sum{namespace="n", model="slow"}', values: 0+180x20}
      - {series: 'kvroute_queue_wait_seconds_sum{namespace="n", model="well"}', values: 0+180x20}
    promql_expr_test:
      - expr: count by (alertname, model) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="KvrouteNoWorkers", model="stuck"}', value: 1}
          - {labels: '{alertname="KvrouteRequestsFailing", model="stuck"}', value: 1}
          - {labels: '{alertname="KvrouteCacheRoutingDegraded", model="off"}', value: 1}
          - {labels: '{alertname="KvrouteCacheTooSmall", model="tight"}', value: 1}
          - {labels: '{alertname="KvrouteWorkersUnhealthy", model="sick"}', value: 1}
          - {labels: '{alertname="KvrouteCredentialsFailing", model="locked"}', value: 1}
          - {labels: '{alertname="KvrouteRequestsQueueing", model="slow"}', value: 1}
