# Prometheus rules. `namespace` and `model` are target labels, which the chart's PodMonitor adds.
groups:
  - name: kvroute
    rules:
      - alert: KvrouteRequestsFailing
        expr: |
          sum by (namespace, model) (rate(kvroute_requests_total{outcome="failed"}[5m]))
            / sum by (namespace, model) (rate(kvroute_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: More than 2% of the requests for {{ $labels.model }} fail.
          description: kvroute_errors_total gives the causes, as does the router's dashboard.
      - alert: KvrouteNoWorkers
        # A model that is asleep has no workers and no waiting requests.
        expr: |
          max by (namespace, model) (kvroute_workers{state="ready"}) == 0
            and sum by (namespace, model) (kvroute_queued_requests) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Requests for {{ $labels.model }} wait, and no worker has started.
          description: The RoutedModel's Ready condition names the cause.
      - alert: KvrouteWorkersUnhealthy
        expr: max by (namespace, model) (kvroute_workers{state="unhealthy"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Some workers of {{ $labels.model }} are unhealthy.
          description: Look at their engines' logs.
      - alert: KvrouteCredentialsFailing
        expr: min by (namespace, model, reason) (kvroute_credentials_ok) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Keys or the certificate of {{ $labels.model }} do not work ({{ $labels.reason }}).
          description: The router's dashboard names the file or the engine.
      - alert: KvrouteCacheRoutingDegraded
        expr: min by (namespace, model, reason) (kvroute_cache_routing_ok) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Routing for {{ $labels.model }} rests on guesses ({{ $labels.reason }}).
          description: The RoutedModel's CacheRouting condition names the cause.
      - alert: KvrouteCacheTooSmall
        expr: min by (namespace, model, reason) (kvroute_cache_room_ok) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Conversations on {{ $labels.model }} evict each other ({{ $labels.reason }}).
          description: The RoutedModel's CacheRoom condition says what to add.
      - alert: KvrouteBusDown
        expr: min by (namespace, model) (kvroute_bus_connected) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A router of {{ $labels.model }} cannot reach NATS.
          description: Requests are still answered, with fewer cache hits.
      - alert: KvrouteRequestsQueueing
        expr: sum by (namespace, model) (rate(kvroute_queue_wait_seconds_sum[5m]))
          / sum by (namespace, model) (rate(kvroute_requests_total[5m])) > 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests for {{ $labels.model }} wait over 2 s on average for a worker.
          description: Add workers, or raise autoscaling.maxReplicas.
      - alert: KvrouteRouterSaturated
        expr: rate(kvroute_process_cpu_seconds_total[5m]) > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A router of {{ $labels.model }} uses most of the one core that it can.
          description: Raise router.replicas.
