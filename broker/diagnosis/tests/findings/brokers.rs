//! Disks, quotas and unreachable brokers. The tests of `nsqctl` cover each state of a shard.

use nsq_diagnosis::UnreachableBroker;
use nsq_peer::{ReplicaState, ReplicaSummary, ShardSummary, StorageLimit};

use crate::fixture::*;

/// Creates a hub with 80 of 100 MiB in use, of which `orders` has the most and is at `storage_limit`.
pub fn create_full_cluster(storage_limit: Option<StorageLimit>) -> Cluster {
    let sizes = [("audit", 4), ("clicks", 15), ("mail", 1), ("orders", 60)];
    let mut topics = sizes.map(|(name, size)| TopicReport {
        log_bytes: size * MIB,
        ..create_topic(name, Vec::new())
    });
    topics[3].storage_limit = storage_limit;
    let mut cluster = Cluster::new(topics.into());
    (cluster.reports[0].disk_used, cluster.reports[0].disk_limit) = (80 * MIB, Some(100 * MIB));
    cluster
}

pub fn create_disk_limit(follower_hub: Option<u32>) -> Option<StorageLimit> {
    Some(StorageLimit::Disk { follower_hub, is_node_disk_low: false })
}

#[test]
fn full_disk_is_named_with_its_use_and_largest_topics() {
    let finding = get_only(&create_full_cluster(create_disk_limit(None)).list_findings());
    assert_eq!(
        finding.problem,
        "the disk of the hub main-hub-0 is full at 80.0 MiB of 100.0 MiB, and rejects publishes to \
         orders; its largest topics: orders 60.0 MiB, clicks 15.0 MiB, audit 4.0 MiB"
    );
    assert_eq!((finding.code, finding.severity), (DiskFull, Severity::Error));

    let mut cluster = create_full_cluster(None);
    assert_eq!(cluster.list_codes(), [DiskFilling]);
    cluster.reports[0].disk_used = 60 * MIB;
    assert_eq!(cluster.list_codes(), []);
}

#[test]
fn full_follower_is_named_with_the_topics_that_it_replicates() {
    let mut cluster = create_full_cluster(create_disk_limit(Some(1)));
    cluster.reports[0].disk_limit = Some(1000 * MIB);
    cluster.reports.push(Report {
        disk_used: 80 * MIB,
        disk_limit: Some(90 * MIB),
        ..create_hub(1, Vec::new())
    });
    let replica = ReplicaSummary {
        hub: 1,
        state: ReplicaState::InSync,
        is_in_sync: true,
        stored_bytes: 80 * MIB,
        lag_bytes: None,
        last_in_sync_time: None,
        error: None,
    };
    cluster.shards =
        vec![ShardSummary { live_leader: Some(0), replicas: vec![replica], ..Default::default() }];
    let Finding { problem, .. } = get_only(&cluster.list_findings());
    assert!(
        problem.contains("main-hub-1 is full") && problem.contains("orders 60.0 MiB"),
        "{problem}"
    );
}

#[test]
fn namespace_quota_is_a_finding_on_the_topic() {
    let limit = StorageLimit::NamespaceQuota {
        namespace: "shop".into(),
        used_bytes: MIB,
        limit_bytes: MIB,
    };
    let finding = create_full_cluster(Some(limit)).list_findings().remove(0);
    assert_eq!((finding.code, finding.subject.topic.as_deref()), (QuotaExceeded, Some("orders")));
    assert!(finding.fix.contains("spec.members.quotas.shop.disk"), "{finding:?}");
}

#[test]
fn finding_is_dated_from_its_first_sample_until_it_ends() {
    let mut cluster = Cluster::new(Vec::new());
    let (name, namespace) = ("main-hub-1".to_owned(), Some("nsq".to_owned()));
    let hub = UnreachableBroker { name, namespace, is_hub: true, cause: String::new() };
    for _ in 0..2 {
        let start = cluster.now;
        cluster.unreachable_brokers = vec![hub.clone()];
        (0..3).for_each(|_| cluster.record_sample());
        let finding = get_only(&cluster.list_findings());
        assert_eq!((finding.code, finding.since), (BrokerUnreachable, Some(start)));
        assert_eq!(finding.command.unwrap(), "kubectl -n nsq describe pod main-hub-1");
        cluster.unreachable_brokers.clear();
        cluster.record_sample();
    }
}

#[test]
fn forged_sidecar_report_causes_no_overflow_and_no_invalid_name() {
    let channel =
        ChannelReport { consumers: 0, in_flight: u64::MAX, ..create_channel("c", u64::MAX) };
    let forged = ChannelReport { paused: true, ..create_channel("a; reboot", 1) };
    let topics = vec![
        create_topic("orders", vec![channel.clone(), forged]),
        create_topic("$(x)", vec![channel]),
    ];
    let mut cluster = Cluster::new(Vec::new());
    cluster.reports.extend([create_sidecar("a", topics.clone()), create_sidecar("b", topics)]);
    cluster.record_sample();
    assert_eq!(cluster.list_codes(), [NoConsumer]);
}

#[test]
fn large_cluster_reports_its_most_severe_findings_and_counts_the_rest() {
    let create_topics = |indexes: std::ops::Range<u64>| {
        Vec::from_iter(indexes.map(|index| {
            let channels = (0..10).map(|number| ChannelReport {
                consumers: 0,
                ..create_channel(&format!("c{number}"), u64::from(index == 999))
            });
            create_topic(&format!("t{index:03}"), channels.collect())
        }))
    };
    let mut cluster = Cluster::new(create_topics(0..1000));
    cluster
        .reports
        .extend((0..1000).map(|index| create_sidecar("app", create_topics(index..index + 1))));
    let diagnosis = cluster.diagnose_within(Scope::default());
    assert_eq!((diagnosis.findings().len(), diagnosis.omitted_count()), (1000, 9000));
    assert_eq!(diagnosis.findings().partition_point(Finding::is_problem), 10);
}

#[test]
fn shard_in_its_first_start_gets_no_promotion_command() {
    let replica = ReplicaSummary {
        hub: 1,
        state: ReplicaState::OutOfSync,
        is_in_sync: false,
        stored_bytes: 0,
        lag_bytes: None,
        last_in_sync_time: None,
        error: None,
    };
    let mut cluster = Cluster::new(Vec::new());
    for (version, expected_code) in [(1, LeaderPending), (2, NoLeader)] {
        cluster.shards = vec![ShardSummary {
            version,
            epoch: 1,
            leader: Some(0),
            in_sync_hubs: [0].into(),
            desired_hubs: vec![0, 1],
            replicas: vec![replica.clone()],
            ..Default::default()
        }];
        let finding = get_only(&cluster.list_findings());
        assert_eq!((finding.code, finding.command), (expected_code, None));
    }
}
