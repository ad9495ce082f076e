# promtool test rules alerts.test.yml
# Each alert is quiet while all is well, and fires once its fault has lasted.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - series: 'up{job="clickscore",instance="a"}'
        values: '1x29 0x30'
      - series: 'up{job="other"}'
        values: '0x60'
    alert_rule_test:
      - {alertname: ClickscoreDown, eval_time: 28m, exp_alerts: []}
      - alertname: ClickscoreDown
        eval_time: 59m
        exp_alerts:
          - exp_labels: {instance: a, job: clickscore, severity: page}
            exp_annotations: {summary: "a does not answer"}
  - interval: 1m
    input_series:
      - series: 'clickscore_requests_total{model="m",outcome="ok"}'
        values: '0+1000x60'
      - series: 'clickscore_requests_total{model="m",outcome="store_down"}'
        values: '0+1x29 30+50x30'
    alert_rule_test:
      - {alertname: ClickscoreFailing, eval_time: 28m, exp_alerts: []}
      - alertname: ClickscoreFailing
        eval_time: 59m
        exp_alerts:
          - exp_labels: {model: m, severity: page}
            exp_annotations: {summary: "Over 1% of requests to m fail or are degraded"}
  - interval: 1m
    input_series:
      - series: 'clickscore_requests_total{model="m",outcome="ok"}'
        values: '0+1000x60'
      - series: 'clickscore_requests_total{outcome="not_found"}'
        values: '0+1x29 30+50x30'
    alert_rule_test:
      - {alertname: ClickscoreBadRequests, eval_time: 28m, exp_alerts: []}
      - alertname: ClickscoreBadRequests
        eval_time: 59m
        exp_alerts:
          - exp_labels: {severity: ticket}
            exp_annotations: {summary: "Over 1% of requests are refused as bad"}
  - interval: 1m
    input_series:
      - series: 'clickscore_request_duration_seconds_bucket{model="m",le="0.01"}'
        values: '0+1000x29 30000+900x30'
      - series: 'clickscore_request_duration_seconds_bucket{model="m",le="0.05"}'
        values: '0+1000x60'
      - series: 'clickscore_request_duration_seconds_bucket{model="m",le="+Inf"}'
        values: '0+1000x60'
    alert_rule_test:
      - {alertname: ClickscoreSlow, eval_time: 28m, exp_alerts: []}
      - alertname: ClickscoreSlow
        eval_time: 59m
        exp_alerts:
          - exp_labels: {model: m, severity: ticket}
            exp_annotations: {summary: "The p99 of m is over 10 ms"}
  - interval: 1m
    input_series:
      - series: 'clickscore_scores_total{model="m",le="+Inf"}'
        values: '0+1000x1560'
      - series: 'clickscore_score_sum_total{model="m"}'
        values: '0+10x1529 15300+5x30'
    alert_rule_test:
      - {alertname: ClickscoreScoresShifted, eval_time: 1528m, exp_alerts: []}
      - alertname: ClickscoreScoresShifted
        eval_time: 1559m
        exp_alerts:
          - exp_labels: {model: m, severity: page}
            exp_annotations: {summary: "The mean score of m is over 25% from yesterday's"}
  - interval: 1m
    input_series:
      - series: 'clickscore_feature_values_total{model="m",feature="f",state="known"}'
        values: '0+700x29 21000+100x30'
      - series: 'clickscore_feature_values_total{model="m",feature="f",state="missing"}'
        values: '0+300x60'
      - series: 'clickscore_feature_training_share{model="m",feature="f",state="missing"}'
        values: '0.3+0x60'
    alert_rule_test:
      - {alertname: ClickscoreFeatureDrift, eval_time: 28m, exp_alerts: []}
      - alertname: ClickscoreFeatureDrift
        eval_time: 59m
        exp_alerts:
          - exp_labels: {feature: f, model: m, severity: ticket, state: missing}
            exp_annotations: {summary: "f is missing far more often than in training"}
  - interval: 1m
    input_series:
      - series: 'clickscore_record_problems_total{entity="ad",problem="missing"}'
        values: '0+9x60'
      - series: 'clickscore_record_problems_total{entity="ad",problem="invalid"}'
        values: '0x29 0+9x30'
    alert_rule_test:
      - {alertname: ClickscoreBadRecords, eval_time: 28m, exp_alerts: []}
      - alertname: ClickscoreBadRecords
        eval_time: 59m
        exp_alerts:
          - exp_labels: {entity: ad, severity: ticket}
            exp_annotations: {summary: "Stored ad records are invalid or lack a column"}
  - interval: 1m
    input_series:
      - series: 'clickscore_model_version{model="m"}'
        values: '5+0x60'
      - series: 'clickscore_version_number{model="m",state="held"}'
        values: '3+0x29 6+0x30'
    alert_rule_test:
      - {alertname: ClickscoreNewestVersionNotLive, eval_time: 28m, exp_alerts: []}
      - alertname: ClickscoreNewestVersionNotLive
        eval_time: 59m
        exp_alerts:
          - exp_labels: {model: m, severity: ticket}
            exp_annotations: {summary: "A newer version of m is held or refused"}
  - interval: 1m
    input_series:
      - series: 'clickscore_model_version{model="m",instance="a"}'
        values: '5+0x29 6+0x30'
      - series: 'clickscore_model_version{model="m",instance="b"}'
        values: '5+0x60'
    alert_rule_test:
      - {alertname: ClickscoreReplicasDisagree, eval_time: 28m, exp_alerts: []}
      - alertname: ClickscoreReplicasDisagree
        eval_time: 59m
        exp_alerts:
          - exp_labels: {model: m, severity: ticket}
            exp_annotations: {summary: "Replicas serve different versions of m"}
  - interval: 1m
    input_series:
      - series: 'clickscore_trained_until_timestamp_seconds{model="m"}'
        values: '-257400+0x60'
    alert_rule_test:
      - {alertname: ClickscoreModelStale, eval_time: 28m, exp_alerts: []}
      - alertname: ClickscoreModelStale
        eval_time: 59m
        exp_alerts:
          - exp_labels: {model: m, severity: ticket}
            exp_annotations: {summary: "m has learned nothing from the last three days"}
  - interval: 1m
    input_series:
      - series: 'clickscore_repository_readable{model="m"}'
        values: '1x29 0x30'
    alert_rule_test:
      - {alertname: ClickscoreRepositoryUnreadable, eval_time: 28m, exp_alerts: []}
      - alertname: ClickscoreRepositoryUnreadable
        eval_time: 59m
        exp_alerts:
          - exp_labels: {model: m, severity: ticket}
            exp_annotations: {summary: "The repository of m cannot be read"}
  - interval: 1m
    input_series:
      - series: 'clickscore_cache_tracking{entity="ad"}'
        values: '1x29 0x30'
    alert_rule_test:
      - {alertname: ClickscoreCacheUntracked, eval_time: 28m, exp_alerts: []}
      - alertname: ClickscoreCacheUntracked
        eval_time: 59m
        exp_alerts:
          - exp_labels: {entity: ad, severity: ticket}
            exp_annotations: {summary: "Redis does not report changes to ad records"}
  - interval: 1m
    input_series:
      - series: 'clickscore_versions_as_wanted{model="m",instance="a"}'
        values: '1x10 0 1x17 0x30'
      - series: 'clickscore_versions_as_wanted{model="m",instance="b"}'
        values: '1x60'
    alert_rule_test:
      - {alertname: ClickscoreNotAsWanted, eval_time: 12m, exp_alerts: []}
      - alertname: ClickscoreNotAsWanted
        eval_time: 59m
        exp_alerts:
          - exp_labels: {model: m, severity: ticket}
            exp_annotations: {summary: "What is loaded of m is not what its repository asks for"}
  - interval: 1m
    input_series:
      - series: 'clickscore_history_stale{model="m"}'
        values: '0x10 1 0x17 1x30'
    alert_rule_test:
      - {alertname: ClickscoreHistoryStale, eval_time: 12m, exp_alerts: []}
      - alertname: ClickscoreHistoryStale
        eval_time: 59m
        exp_alerts:
          - exp_labels: {model: m, severity: ticket}
            exp_annotations: {summary: "The history of m is no longer refreshed"}
  - interval: 1m
    input_series:
      - series: 'clickscore_history_last_impression_timestamp_seconds{model="m"}'
        values: '0+60x400 24000x400'
    alert_rule_test:
      - {alertname: ClickscoreHistoryLogStalled, eval_time: 750m, exp_alerts: []}
      - alertname: ClickscoreHistoryLogStalled
        eval_time: 790m
        exp_alerts:
          - exp_labels: {model: m, severity: ticket}
            exp_annotations: {summary: "The history of m has no impression from the last six hours"}
