# docs/operations.md says what to do about each.
groups:
  - name: clickscore
    rules:
      - alert: ClickscoreDown
        expr: up{job=~"clickscore.*"} == 0
        for: 1m
        labels: {severity: page}
        annotations: {summary: "{{ $labels.instance }} does not answer"}

      - alert: ClickscoreFailing
        expr: >-
          sum by (model) (rate(clickscore_requests_total{outcome=~"overloaded|deadline|store_down|unavailable|error|degraded"}[5m]))
          / sum by (model) (rate(clickscore_requests_total[5m])) > 0.01
        for: 2m
        labels: {severity: page}
        annotations: {summary: "Over 1% of requests to {{ $labels.model }} fail or are degraded"}

      - alert: ClickscoreBadRequests
        expr: >-
          sum(rate(clickscore_requests_total{outcome=~"invalid|too_large|not_found|unauthorized|too_slow"}[5m]))
          / sum(rate(clickscore_requests_total[5m])) > 0.01
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "Over 1% of requests are refused as bad"}

      - alert: ClickscoreSlow
        expr: histogram_quantile(0.99, sum by (model, le) (rate(clickscore_request_duration_seconds_bucket[5m]))) > 0.01
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "The p99 of {{ $labels.model }} is over 10 ms"}

      - alert: ClickscoreScoresShifted
        expr: >-
          abs(ln(
            sum by (model) (rate(clickscore_score_sum_total[10m])) / sum by (model) (rate(clickscore_scores_total{le="+Inf"}[10m]))
            / (sum by (model) (rate(clickscore_score_sum_total[1h] offset 1d))
               / sum by (model) (rate(clickscore_scores_total{le="+Inf"}[1h] offset 1d)))
          )) > 0.223  # ln 1.25
        for: 15m
        labels: {severity: page}
        annotations: {summary: "The mean score of {{ $labels.model }} is over 25% from yesterday's"}

      - alert: ClickscoreFeatureDrift
        expr: >-
          sum by (model, feature, state) (rate(clickscore_feature_values_total{state!="known"}[10m]))
          / ignoring (state) group_left sum by (model, feature) (rate(clickscore_feature_values_total[10m]))
          - max by (model, feature, state) (clickscore_feature_training_share) > 0.2
        for: 15m
        labels: {severity: ticket}
        annotations: {summary: "{{ $labels.feature }} is {{ $labels.state }} far more often than in training"}

      - alert: ClickscoreBadRecords
        expr: sum by (entity) (rate(clickscore_record_problems_total{problem!="missing"}[5m])) > 0
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "Stored {{ $labels.entity }} records are invalid or lack a column"}

      - alert: ClickscoreNewestVersionNotLive
        expr: >-
          max by (model) (clickscore_version_number{state=~"held|refused"})
          > max by (model) (clickscore_model_version)
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "A newer version of {{ $labels.model }} is held or refused"}

      - alert: ClickscoreReplicasDisagree
        expr: max by (model) (clickscore_model_version) != min by (model) (clickscore_model_version)
        for: 5m
        labels: {severity: ticket}
        annotations: {summary: "Replicas serve different versions of {{ $labels.model }}"}

      - alert: ClickscoreNotAsWanted
        expr: min by (model) (clickscore_versions_as_wanted) == 0
        for: 5m
        labels: {severity: ticket}
        annotations: {summary: "What is loaded of {{ $labels.model }} is not what its repository asks for"}

      - alert: ClickscoreModelStale
        expr: time() - max by (model) (clickscore_trained_until_timestamp_seconds) > 3 * 86400
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "{{ $labels.model }} has learned nothing from the last three days"}

      - alert: ClickscoreHistoryStale
        expr: max by (model) (clickscore_history_stale) == 1
        for: 5m
        labels: {severity: ticket}
        annotations: {summary: "The history of {{ $labels.model }} is no longer refreshed"}

      - alert: ClickscoreHistoryLogStalled
        expr: time() - min by (model) (clickscore_history_last_impression_timestamp_seconds) > 6 * 3600
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "The history of {{ $labels.model }} has no impression from the last six hours"}

      - alert: ClickscoreRepositoryUnreadable
        expr: min by (model) (clickscore_repository_readable) == 0
        for: 5m
        labels: {severity: ticket}
        annotations: {summary: "The repository of {{ $labels.model }} cannot be read"}

      - alert: ClickscoreCacheUntracked
        expr: min by (entity) (clickscore_cache_tracking) == 0
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "Redis does not report changes to {{ $labels.entity }} records"}
