# A standby reads nothing, so the rules on reading and training leave it out.
groups:
  - name: ripplewalk
    rules:
      - alert: RipplewalkDown
        # Service discovery drops a stopped container, so its `up` vanishes instead of being 0.
        expr: |
          up{job="ripplewalk"} == 0
          or (present_over_time(up{job="ripplewalk"}[1h]) unless up{job="ripplewalk"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The process does not answer. Its log gives the cause.

      - alert: RipplewalkStalled
        expr: |
          ripplewalk_loop_stalled_seconds > 60
          or (
            (
              ripplewalk_kafka_connected == 0
              or ripplewalk_consumer_lag > 0
                and sum without (result) (rate(ripplewalk_events_total[2m])) == 0
            )
            unless ripplewalk_standby == 1
          )
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: The daemon is not reading. /readyz gives the reason.

      - alert: RipplewalkLagging
        expr: |
          (
            ripplewalk_consumer_lag > 10000 and deriv(ripplewalk_consumer_lag[10m]) >= 0
            unless ripplewalk_standby == 1
          )
          or ripplewalk_replica_lag > 10000 and deriv(ripplewalk_replica_lag[10m]) >= 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Many records are unread, and their number is not falling.

      - alert: RipplewalkStale
        expr: ripplewalk_oldest_untrained_seconds > 300 unless ripplewalk_standby == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Edges wait over five minutes for training. Add threads or train fewer models.

      - alert: RipplewalkRejecting
        expr: |
          sum without (result) (rate(ripplewalk_events_total{result="rejected"}[5m]))
            > 0.01 * sum without (result) (rate(ripplewalk_events_total[5m]))
          or ripplewalk_paused_topics > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of events are rejected, or a topic is paused. See inspect --rejects.

      - alert: RipplewalkQualityFalling
        expr: |
          avg_over_time(ripplewalk_link_auc[30m])
            < avg_over_time(ripplewalk_link_auc[1d] offset 1h) - 0.05
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Live AUC is 0.05 under the past day's. Look for a change in the stream.

      - alert: RipplewalkMemoryLow
        expr: |
          ripplewalk_memory_headroom_bytes < 0.15 * ripplewalk_memory_limit_bytes
          or ripplewalk_shard_memory_headroom_bytes < 0.15 * ripplewalk_shard_memory_limit_bytes
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Reading will soon stop for lack of memory. Raise the limit or expire edges.

      - alert: RipplewalkShardAway
        expr: ripplewalk_shard_up == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: A shard is unavailable, so reading and training wait. /readyz gives the reason.

      - alert: RipplewalkSnapshotFailed
        expr: increase(ripplewalk_snapshots_total{result="failed"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: A snapshot or backup failed in the last hour. The log gives the cause.

      - alert: RipplewalkReplicaDisconnected
        expr: ripplewalk_replica_connected == 0
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: A replica cannot read the change feed, so its answers are growing old.
