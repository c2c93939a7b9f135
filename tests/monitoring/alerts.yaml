# Unit tests for `promtool test rules`. Each has series that must fire, and series that must not.
rule_files: [../../charts/kube-nsq/files/alerts.yaml]
tests:
  - name: a backlog is old across brokers, unless it is paused or only deferred
    interval: 1m
    input_series:
      - {series: 'nsq_channel_oldest_message_age_seconds{nsq_cluster="n/c", pod="a", topic="t", channel="slow"}', values: 0+60x20}
      - {series: 'nsq_channel_depth{nsq_cluster="n/c", pod="a", topic="t", channel="slow"}', values: 0x20}
      - {series: 'nsq_channel_depth{nsq_cluster="n/c", pod="b", topic="t", channel="slow"}', values: 9x20}
      - {series: 'nsq_channel_oldest_message_age_seconds{nsq_cluster="n/c", topic="t", channel="paused"}', values: 0+60x20}
      - {series: 'nsq_channel_depth{nsq_cluster="n/c", topic="t", channel="paused"}', values: 9x20}
      - {series: 'nsq_channel_paused{nsq_cluster="n/c", topic="t", channel="paused"}', values: 1x20}
      - {series: 'nsq_channel_oldest_message_age_seconds{nsq_cluster="n/c", topic="t", channel="deferred"}', values: 3600x20}
      - {series: 'nsq_channel_depth{nsq_cluster="n/c", topic="t", channel="deferred"}', values: 0x20}
    alert_rule_test:
      - {eval_time: 15m, alertname: NsqBacklogOld}
      - eval_time: 20m
        alertname: NsqBacklogOld
        exp_alerts:
          - exp_labels: {severity: warning, nsq_cluster: n/c, topic: t, channel: slow}
            exp_annotations:
              summary: A channel has an old backlog.
              description: The oldest message of t/slow in n/c is 20m 0s old.

  - name: a delay or a flow limit explains an old backlog, unless consumers fail or hang
    interval: 1m
    input_series:
      - {series: 'nsq_channel_oldest_message_age_seconds{nsq_cluster="n/c", topic="t", channel="delayed"}', values: 3600x20}
      - {series: 'nsq_channel_depth{nsq_cluster="n/c", topic="t", channel="delayed"}', values: 9x20}
      - {series: 'nsq_channel_lag_seconds{nsq_cluster="n/c", topic="t", channel="delayed"}', values: 1x20}
      - {series: 'nsq_channel_oldest_message_age_seconds{nsq_cluster="n/c", topic="t", channel="rate"}', values: 3600x20}
      - {series: 'nsq_channel_depth{nsq_cluster="n/c", topic="t", channel="rate"}', values: 9x20}
      - {series: 'nsq_channel_rate_limited{nsq_cluster="n/c", topic="t", channel="rate"}', values: 1x20}
      - {series: 'nsq_channel_lag_seconds{nsq_cluster="n/c", topic="t", channel="rate"}', values: 3600x20}
      - {series: 'nsq_channel_oldest_message_age_seconds{nsq_cluster="n/c", topic="t", channel="bounded"}', values: 3600x20}
      - {series: 'nsq_channel_depth{nsq_cluster="n/c", topic="t", channel="bounded"}', values: 9x20}
      - {series: 'nsq_channel_in_flight_limited{nsq_cluster="n/c", topic="t", channel="bounded"}', values: 1x20}
      - {series: 'nsq_channel_finished_total{nsq_cluster="n/c", topic="t", channel="bounded"}', values: 0+9x20}
      - {series: 'nsq_channel_oldest_message_age_seconds{nsq_cluster="n/c", topic="t", channel="hung"}', values: 3600x20}
      - {series: 'nsq_channel_depth{nsq_cluster="n/c", topic="t", channel="hung"}', values: 9x20}
      - {series: 'nsq_channel_in_flight_limited{nsq_cluster="n/c", topic="t", channel="hung"}', values: 1x20}
      - {series: 'nsq_channel_finished_total{nsq_cluster="n/c", topic="t", channel="hung"}', values: 9x20}
      - {series: 'nsq_channel_lag_seconds{nsq_cluster="n/c", topic="t", channel="hung"}', values: 3600x20}
      - {series: 'nsq_channel_oldest_message_age_seconds{nsq_cluster="n/c", topic="t", channel="failing"}', values: 3600x20}
      - {series: 'nsq_channel_depth{nsq_cluster="n/c", topic="t", channel="failing"}', values: 9x20}
      - {series: 'nsq_channel_rate_limited{nsq_cluster="n/c", topic="t", channel="failing"}', values: 1x20}
      - {series: 'nsq_channel_finished_total{nsq_cluster="n/c", topic="t", channel="failing"}', values: 0+1x20}
      - {series: 'nsq_channel_requeued_total{nsq_cluster="n/c", topic="t", channel="failing"}', values: 0+9x20}
      - {series: 'nsq_channel_timed_out_total{nsq_cluster="n/c", topic="t", channel="failing"}', values: 0x20}
    alert_rule_test:
      - eval_time: 20m
        alertname: NsqBacklogOld
        exp_alerts:
          - exp_labels: {severity: warning, nsq_cluster: n/c, topic: t, channel: hung}
            exp_annotations:
              summary: A channel has an old backlog.
              description: The oldest message of t/hung in n/c is 1h 0m 0s old.
          - exp_labels: {severity: warning, nsq_cluster: n/c, topic: t, channel: failing}
            exp_annotations:
              summary: A channel has an old backlog.
              description: The oldest message of t/failing in n/c is 1h 0m 0s old.

  - name: a consumer at any broker serves the channel
    interval: 1m
    input_series:
      - {series: 'nsq_channel_depth{nsq_cluster="n/c", topic="t", channel="alone"}', values: 7x10}
      - {series: 'nsq_channel_consumers{nsq_cluster="n/c", topic="t", channel="alone"}', values: 0x10}
      - {series: 'nsq_channel_depth{nsq_cluster="n/c", pod="a", topic="t", channel="served"}', values: 7x10}
      - {series: 'nsq_channel_consumers{nsq_cluster="n/c", pod="a", topic="t", channel="served"}', values: 0x10}
      - {series: 'nsq_channel_consumers{nsq_cluster="n/c", pod="b", topic="t", channel="served"}', values: 1x10}
      - {series: 'nsq_channel_depth{nsq_cluster="n/c", topic="t", channel="empty"}', values: 0x10}
      - {series: 'nsq_channel_consumers{nsq_cluster="n/c", topic="t", channel="empty"}', values: 0x10}
    alert_rule_test:
      - eval_time: 10m
        alertname: NsqNoConsumers
        exp_alerts:
          - exp_labels: {severity: warning, nsq_cluster: n/c, topic: t, channel: alone}
            exp_annotations:
              summary: A channel has messages and no consumer.
              description: 7 messages are queued in t/alone of n/c.

  - name: handoff fails without a link or under rejections, but not for one rejection
    interval: 30s
    input_series:
      - {series: 'nsq_hub_links{component="sidecar", namespace="n", pod="cut"}', values: 0x20}
      - {series: 'nsq_hub_links{component="sidecar", namespace="n", pod="fine"}', values: 1x20}
      - {series: 'nsq_topic_handoff_refusals_total{namespace="n", pod="refused"}', values: 0+5x20}
      - {series: 'nsq_topic_handoff_refusals_total{namespace="n", pod="fine"}', values: 0 1x19}
    alert_rule_test:
      - eval_time: 6m
        alertname: NsqHandoffFailing
        exp_alerts:
          - exp_labels: {severity: critical, namespace: "n", pod: cut}
            exp_annotations:
              summary: A broker cannot hand off its messages to a hub.
              description: No hub accepts the messages of n/cut. Publishes fail or, with acks Local or Fsync, are lost if a sidecar's pod terminates.
          - exp_labels: {severity: critical, namespace: "n", pod: refused}
            exp_annotations:
              summary: A broker cannot hand off its messages to a hub.
              description: No hub accepts the messages of n/refused. Publishes fail or, with acks Local or Fsync, are lost if a sidecar's pod terminates.

  - name: a disk fills, and then publishes are rejected
    interval: 1m
    input_series:
      - {series: 'nsq_disk_used_bytes{namespace="n", pod="full"}', values: 70x5}
      - {series: 'nsq_disk_limit_bytes{namespace="n", pod="full"}', values: 100x5}
      - {series: 'nsq_disk_used_bytes{namespace="n", pod="fine"}', values: 60x5}
      - {series: 'nsq_disk_limit_bytes{namespace="n", pod="fine"}', values: 100x5}
      - {series: 'nsq_publishes_refused_total{nsq_cluster="n/c", reason="disk_full"}', values: 0+9x5}
      - {series: 'nsq_publishes_refused_total{nsq_cluster="n/c", reason="exiting"}', values: 0+9x5}
    alert_rule_test:
      - eval_time: 5m
        alertname: NsqDiskNearCap
        exp_alerts:
          - exp_labels: {severity: warning, namespace: "n", pod: full}
            exp_annotations:
              summary: A broker is near its disk limit.
              description: n/full has used 70% of its disk limit.
      - eval_time: 5m
        alertname: NsqPublishesRefused
        exp_alerts:
          - exp_labels: {severity: critical, nsq_cluster: n/c, reason: disk_full}
            exp_annotations:
              summary: Brokers are rejecting publishes.
              description: Brokers of n/c reject publishes with the reason disk_full.

  - name: dead letters fire while they are new, even if they were made before the first scrape
    interval: 1m
    input_series:
      - {series: 'nsq_channel_dead_lettered_total{nsq_cluster="n/c", topic="t", channel="c"}', values: 4x30 5x30}
    alert_rule_test:
      - {eval_time: 30m, alertname: NsqDeadLetters}
      - {eval_time: 50m, alertname: NsqDeadLetters}
      - eval_time: 1m
        alertname: NsqDeadLetters
        exp_alerts: &letters
          - exp_labels: {severity: warning, nsq_cluster: n/c, topic: t, channel: c}
            exp_annotations:
              summary: Messages were moved to a dead-letter topic.
              description: t/c of n/c has new dead letters.
      - {eval_time: 32m, alertname: NsqDeadLetters, exp_alerts: *letters}

  - name: corruption fires for an hour, even if it was found before the first scrape
    interval: 1m
    input_series:
      - {series: 'nsq_channel_lost_total{namespace="n", pod="early", topic="t", channel="c"}', values: 3x200}
      - {series: 'nsq_channel_lost_total{namespace="n", pod="late", topic="t", channel="c"}', values: 0x100 3x100}
    alert_rule_test:
      - {eval_time: 200m, alertname: NsqDataDamaged}
      - eval_time: 1m
        alertname: NsqDataDamaged
        exp_alerts:
          - exp_labels: {severity: critical, namespace: "n", pod: early, topic: t, channel: c}
            exp_annotations:
              summary: Messages were lost because of a corrupt log.
              description: n/early could not read messages of t/c.
      - eval_time: 105m
        alertname: NsqDataDamaged
        exp_alerts:
          - exp_labels: {severity: critical, namespace: "n", pod: late, topic: t, channel: c}
            exp_annotations:
              summary: Messages were lost because of a corrupt log.
              description: n/late could not read messages of t/c.

  - name: a certificate fires by the fraction of its lifetime, not by days
    interval: 1m
    input_series:
      - {series: 'nsq_certificate_start_timestamp_seconds{namespace="n", pod="old", certificate="link"}', values: -7000000x15}
      - {series: 'nsq_certificate_expiry_timestamp_seconds{namespace="n", pod="old", certificate="link"}', values: 776000x15}
      - {series: 'nsq_certificate_start_timestamp_seconds{namespace="n", pod="brief", certificate="link"}', values: -43200x15}
      - {series: 'nsq_certificate_expiry_timestamp_seconds{namespace="n", pod="brief", certificate="link"}', values: 43200x15}
    alert_rule_test:
      - eval_time: 15m
        alertname: NsqCertificateExpiring
        exp_alerts:
          - exp_labels: {severity: warning, namespace: "n", pod: old, certificate: link}
            exp_annotations:
              summary: A certificate has not been renewed.
              description: The link certificate of n/old has less than a fifth of its validity period left.

  - name: our own pods matter, and a user's do not
    interval: 1m
    input_series:
      - {series: 'up{nsq_cluster="n/c", component="hub", namespace="n", pod="hub"}', values: 0x20}
      - {series: 'up{nsq_cluster="n/c", component="sidecar", namespace="n", pod="app"}', values: 0x20}
      - {series: 'up{component="hub", namespace="n", pod="foreign"}', values: 0x20}
      - {series: nsq_operator_reconcile_errors_total, values: 0+1x20}
    alert_rule_test:
      - eval_time: 5m
        alertname: NsqComponentDown
        exp_alerts:
          - exp_labels: {severity: warning, nsq_cluster: n/c, component: hub, namespace: "n", pod: hub}
            exp_annotations:
              summary: A hub or a discovery pod is unreachable.
              description: Prometheus cannot scrape n/hub.
      - {eval_time: 10m, alertname: NsqReconcileFailing}
      - eval_time: 20m
        alertname: NsqReconcileFailing
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Reconciles are failing repeatedly.
              description: Changes to some NsqCluster, Topic or Channel are not taking effect.

  - name: memory pressure fires despite rejected scrapes, but not for a pod that is gone
    interval: 1m
    input_series:
      - {series: 'nsq_memory_scarce{instance="a", namespace="n", pod="full"}', values: 1 1 stale}
      - {series: 'up{instance="a"}', values: 1 1 0x10}
      - {series: 'nsq_memory_scarce{instance="b"}', values: 1 1 stale}
      - {series: 'up{instance="b"}', values: 1 1 stale}
      - {series: 'nsq_memory_scarce{instance="c"}', values: 1 1 0x10}
      - {series: 'up{instance="c"}', values: 1x12}
    alert_rule_test:
      - eval_time: 10m
        alertname: NsqMemoryScarce
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, namespace: "n", pod: full}
            exp_annotations:
              summary: A broker is near its memory limit.
              description: n/full rejects new topics and channels, and disconnects stalled clients.

  - name: the operator is down while its pods are gone, or none leads
    interval: 1m
    input_series:
      - {series: 'up{nsq_cluster="n/c", component="hub"}', values: 1x20}
      - {series: 'nsq_operator_leader{pod="a"}', values: 1x4 stale}
      - {series: 'nsq_operator_leader{pod="b"}', values: 0x4 stale _x5 0x3 1x5}
    alert_rule_test:
      - {eval_time: 9m, alertname: NsqOperatorDown}
      - {eval_time: 17m, alertname: NsqOperatorDown}
      - eval_time: 10m
        alertname: NsqOperatorDown
        exp_alerts: &down
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The operator has no leader.
              description: Resources are not reconciled and certificates are not renewed. If no replica runs, labelled pods cannot be created.
      - {eval_time: 13m, alertname: NsqOperatorDown, exp_alerts: *down}

  - name: a broker outside Kubernetes needs no operator
    interval: 1m
    input_series:
      - {series: 'up{job="nsqd"}', values: 1x10}
    alert_rule_test:
      - {eval_time: 10m, alertname: NsqOperatorDown}

  - name: unsent messages fire for an hour, from a namespace's first loss and from a later one
    interval: 1m
    input_series:
      - {series: 'nsq_operator_unsent_messages_total{pod="a", pod_namespace="shop"}', values: _x5 20x94 25x100}
    alert_rule_test:
      - {eval_time: 4m, alertname: NsqUnsentMessages}
      - eval_time: 6m
        alertname: NsqUnsentMessages
        exp_alerts: &unsent
          - exp_labels: {severity: critical, pod_namespace: shop}
            exp_annotations:
              summary: A sidecar exited with messages that no hub accepted.
              description: Messages published in namespace shop were lost. Events with the reason UnsentMessages name the pods.
      - {eval_time: 70m, alertname: NsqUnsentMessages}
      - {eval_time: 101m, alertname: NsqUnsentMessages, exp_alerts: *unsent}
      - {eval_time: 170m, alertname: NsqUnsentMessages}

  - name: a shard lacks a leader or a quorum, but not during a failover or at only one discovery pod
    interval: 1m
    input_series:
      - {series: 'nsq_discovery_shard_has_leader{nsq_cluster="n/c", pod="a", shard="0"}', values: 0x5}
      - {series: 'nsq_discovery_shard_has_quorum{nsq_cluster="n/c", pod="a", shard="0"}', values: 0x5}
      - {series: 'nsq_discovery_shard_has_leader{nsq_cluster="n/c", pod="a", shard="1"}', values: 1x5}
      - {series: 'nsq_discovery_shard_has_quorum{nsq_cluster="n/c", pod="a", shard="1"}', values: 0x5}
      - {series: 'nsq_discovery_shard_has_leader{nsq_cluster="n/c", pod="a", shard="2"}', values: 0x5}
      - {series: 'nsq_discovery_shard_has_quorum{nsq_cluster="n/c", pod="a", shard="2"}', values: 0x5}
      - {series: 'nsq_discovery_shard_has_leader{nsq_cluster="n/c", pod="b", shard="2"}', values: 1x5}
      - {series: 'nsq_discovery_shard_has_quorum{nsq_cluster="n/c", pod="b", shard="2"}', values: 1x5}
      - {series: 'nsq_discovery_shard_has_leader{nsq_cluster="n/c", pod="a", shard="3"}', values: 1x3 0 0}
      - {series: 'nsq_discovery_shard_has_quorum{nsq_cluster="n/c", pod="a", shard="3"}', values: 1x3 0 0}
    alert_rule_test:
      - eval_time: 5m
        alertname: NsqShardNoLeader
        exp_alerts:
          - exp_labels: {severity: critical, nsq_cluster: n/c, shard: "0"}
            exp_annotations:
              summary: A shard has no leader.
              description: The messages of shard 0 in n/c are not delivered.
      - eval_time: 5m
        alertname: NsqShardNoQuorum
        exp_alerts:
          - exp_labels: {severity: critical, nsq_cluster: n/c, shard: "1"}
            exp_annotations:
              summary: A shard cannot commit writes.
              description: The leader of shard 1 in n/c reaches too few in-sync replicas.

  - name: under-replication and lag fire only if they persist
    interval: 1m
    input_series:
      - {series: 'nsq_discovery_shard_in_sync_replicas{nsq_cluster="n/c", shard="0"}', values: 2x15}
      - {series: 'nsq_discovery_shard_desired_replicas{nsq_cluster="n/c", shard="0"}', values: 3x15}
      - {series: 'nsq_discovery_shard_in_sync_replicas{nsq_cluster="n/c", shard="1"}', values: 2x10 3x4}
      - {series: 'nsq_discovery_shard_desired_replicas{nsq_cluster="n/c", shard="1"}', values: 3x15}
      - {series: 'nsq_replica_lag_bytes{nsq_cluster="n/c", shard="0", follower="1"}', values: 16777216x15}
      - {series: 'nsq_replica_lag_bytes{nsq_cluster="n/c", shard="0", follower="2"}', values: 4096x10 16777216x4}
    alert_rule_test:
      - {eval_time: 14m, alertname: NsqShardUnderReplicated}
      - eval_time: 15m
        alertname: NsqShardUnderReplicated
        exp_alerts:
          - exp_labels: {severity: warning, nsq_cluster: n/c, shard: "0"}
            exp_annotations:
              summary: A shard has fewer in-sync replicas than desired.
              description: The in-sync replica count of shard 0 in n/c is 2.
      - eval_time: 15m
        alertname: NsqReplicaLagging
        exp_alerts:
          - exp_labels: {severity: warning, nsq_cluster: n/c, shard: "0", follower: "1"}
            exp_annotations:
              summary: A replica is persistently behind its leader.
              description: Hub 1 of n/c has yet to fsync 16MiB of shard 0.

  - name: records are lost until any discovery pod has rebuilt them
    interval: 1m
    input_series:
      - {series: 'nsq_discovery_shard_records_lost{nsq_cluster="n/c", pod="a"}', values: 1x10}
      - {series: 'nsq_discovery_shard_records_lost{nsq_cluster="n/c", pod="b"}', values: 1x5 0x4}
    alert_rule_test:
      - {eval_time: 10m, alertname: NsqShardRecordsLost}
      - eval_time: 5m
        alertname: NsqShardRecordsLost
        exp_alerts:
          - exp_labels: {severity: critical, nsq_cluster: n/c}
            exp_annotations:
              summary: The shards' records are lost.
              description: Shards of n/c cannot fail over until every hub is running.
