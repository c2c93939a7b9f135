//! A catalog that is sent in parts, and whose unused topics cost no file.

use std::fs;
use std::ops::Range;
use std::time::Instant;

use nsq_broker_tests::{Broker, Cluster, WAIT_TIMEOUT};
use nsq_catalog::DeclaredTopic;
use nsq_settings::{Acks, Rights, TopicSettings};

use crate::support::*;

const CHANNELS: [&str; 4] = ["audit", "billing", "search", "shipping"];
/// The topics that an unoptimized hub applies within [`WAIT_TIMEOUT`] on a loaded machine.
const TOPICS_PER_TIMEOUT: u32 = 1000;

/// Like `wait_until`, with a timeout that grows with `topic_count`.
#[track_caller]
fn wait_for_topics(topic_count: usize, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + WAIT_TIMEOUT * (1 + topic_count as u32 / TOPICS_PER_TIMEOUT);
    while !condition() {
        assert!(Instant::now() < deadline, "timed out with {topic_count} topics");
        std::thread::sleep(SECOND / 10);
    }
}

fn format_name(index: usize) -> String {
    format!("orders-{index:06}")
}

/// Declares the topics `indexes` in one revision, and waits until both hubs have it.
fn declare_topics(cluster: &mut Cluster, indexes: Range<usize>) {
    let topic = DeclaredTopic {
        settings: Some(Default::default()),
        channels: CHANNELS.map(|name| (name.to_owned(), Default::default())).into(),
        rights: Some(Rights::with_owner("shop")),
        ..Default::default()
    };
    let (topic_count, mut revision) = (indexes.end, 0);
    cluster.edit_desired_state(|state| {
        state.topics.extend(indexes.map(|index| (format_name(index), topic.clone())));
        revision = state.revision;
    });
    wait_for_topics(topic_count, || {
        let reports = cluster.discovery.get_reports();
        reports.values().filter(|report| report.revision == revision).count() == 2
    });
}

fn print_usage<'a>(step: &str, cluster: &Cluster, brokers: impl IntoIterator<Item = &'a Broker>) {
    let epochs =
        Vec::from_iter(cluster.discovery.get_records().values().map(|record| record.epoch));
    println!("{step}, at the epochs {epochs:?}");
    for usage in brokers.into_iter().map(Broker::measure_usage) {
        let [resident, peak] =
            [usage.resident_bytes, usage.peak_resident_bytes].map(|bytes| bytes >> 20);
        println!("  {:?} of CPU time, {resident} MiB resident, at most {peak} MiB", usage.cpu);
    }
}

/// With `--nocapture`, it prints each broker's resource usage for `NSQ_DECLARED_TOPICS` topics.
#[test]
fn unused_topics_have_no_files_and_keep_their_channels_through_a_failover() {
    let topic_count: usize =
        std::env::var("NSQ_DECLARED_TOPICS").map_or(500, |count| count.parse().unwrap());
    let settings = Some(TopicSettings { acks: Some(Acks::Hub), ..Default::default() });
    let nsqd = create_nsqd().with_flag("--max-topics-and-channels=2");
    let mut cluster = Cluster::start_replicated(
        nsqd,
        2,
        2,
        "t",
        DeclaredTopic { settings, ..Default::default() },
    );
    cluster.wait_until_replicated();
    let sidecar = cluster.start_linked_sidecar("early");
    let print_all = |step, cluster: &Cluster| {
        print_usage(step, cluster, cluster.hubs.iter().chain([&sidecar]));
    };
    print_all("started", &cluster);
    declare_topics(&mut cluster, 0..topic_count);
    print_all("declared the topics", &cluster);
    for index in topic_count..topic_count + 3 {
        declare_topics(&mut cluster, index..index + 1);
        print_all("declared one more", &cluster);
    }

    let (used, unused) = (format_name(topic_count + 2), format_name(0));
    for hub in &cluster.hubs {
        // After a failover, a hub has no statistics of an unused topic until it leads a shard again.
        wait_for_topics(topic_count, || hub.fetch_channel_stats(&unused, "audit")["depth"] == 0);
        assert_eq!(
            fs::read_dir(hub.data_directory().join("shards/0/data/topics")).unwrap().count(),
            0
        );
    }
    assert!(cluster.discovery.get_reports().values().all(|report| report.topics.is_empty()));
    let late_sidecar = cluster.start_sidecar("late");
    wait_for_topics(topic_count, || fetch_metric(&late_sidecar, "nsq_hub_links", &[]) == Some(2.0));
    print_usage("started a sidecar", &cluster, cluster.hubs.iter().chain([&late_sidecar]));

    cluster.wait_until_replicated();
    cluster.hubs[0].kill();
    wait_for_topics(topic_count, || {
        let report = cluster.discovery.get_reports().remove(&1);
        report.is_some_and(|report| {
            report.iter_brokers().flat_map(|broker| broker.shard).count() == 2
        })
    });
    let hub = &cluster.hubs[1];
    for sidecar in [&sidecar, &late_sidecar] {
        publish_each(sidecar, &used, &["x"]);
    }
    CHANNELS.iter().for_each(|channel| _ = assert_delivers(hub, &used, channel, &["x"; 2]));
    hub.create_channel("undeclared", "c");
    assert_eq!(hub.http().post("/topic/create?topic=other", "").status, 503);
    print_usage("failed over", &cluster, [hub, &sidecar]);
}
