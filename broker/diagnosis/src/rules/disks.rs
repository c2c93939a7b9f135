//! Finds disks that reject publishes, or soon will.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use bytesize::ByteSize;
use nsq_catalog::parse_ordinal;
use nsq_peer::{StorageLimit, TopicReport};
use nsq_protocol::name;

use super::Context;
use crate::command::build_nsqctl_command;
use crate::{BrokerState, Diagnosis, Finding, FindingCode, Subject, format_count};

/// One topic's publishes are rejected from 80% of the limit.
const WARNING_PERCENT: u128 = 60;
const MAX_LISTED_TOPICS: usize = 3;

/// The publishes that one disk rejects.
#[derive(Default)]
struct Rejections<'a> {
    topics: BTreeSet<&'a str>,
    is_node_disk_low: bool,
}

/// Adds a finding for each disk that is full or above [`WARNING_PERCENT`].
pub(super) fn check_disks(context: Context, diagnosis: &mut Diagnosis) {
    let rejections = collect_rejections(context);
    for (index, broker) in context.state.brokers.iter().enumerate() {
        let (used, limit) = (broker.report.disk_used, broker.report.disk_limit);
        let is_filling =
            limit.is_some_and(|limit| u128::from(used) * 100 > u128::from(limit) * WARNING_PERCENT);
        if (is_filling || rejections.contains_key(&index)) && context.scope.includes_broker(broker)
        {
            diagnosis.add(describe_disk(context, broker, rejections.get(&index)));
        }
    }
}

/// Returns the rejections by the index of the broker whose disk causes them.
fn collect_rejections<'a>(context: Context<'a>) -> HashMap<usize, Rejections<'a>> {
    let (brokers, mut rejections) = (&context.state.brokers, HashMap::<_, Rejections>::new());
    for (index, broker) in brokers.iter().enumerate() {
        for topic in &broker.report.topics {
            if let Some(StorageLimit::Disk { follower_hub, is_node_disk_low }) = topic.storage_limit
                && is_durable(topic)
                && context.scope.includes_queue(&topic.name, None)
            {
                let follower_index =
                    (follower_hub.filter(|_| broker.report.is_hub)).and_then(|hub| {
                        brokers.iter().position(|broker| get_ordinal(broker) == Some(hub))
                    });
                let entry = rejections.entry(follower_index.unwrap_or(index)).or_default();
                entry.topics.insert(&topic.name);
                entry.is_node_disk_low |= is_node_disk_low;
            }
        }
    }
    rejections
}

fn describe_disk(
    context: Context,
    broker: &BrokerState,
    rejections: Option<&Rejections>,
) -> Finding {
    let limit = broker.report.disk_limit.map(|limit| format!(" of {}", ByteSize(limit)));
    let usage = format!("{}{}", ByteSize(broker.report.disk_used), limit.unwrap_or_default());
    let (code, condition) = match rejections {
        Some(Rejections { topics, is_node_disk_low }) => {
            let topics = match topics.first().filter(|_| topics.len() == 1) {
                Some(topic) => topic.to_string(),
                None => format_count(topics.len() as u64, "topic"),
            };
            let cause = ", since its node's disk is near the kubelet's eviction threshold";
            let cause = if *is_node_disk_low { cause } else { "" };
            (
                FindingCode::DiskFull,
                format!("is full at {usage}{cause}, and rejects publishes to {topics}"),
            )
        }
        None => {
            (FindingCode::DiskFilling, format!("holds {usage}, and may reject publishes from 80%"))
        }
    };
    let mut problem = format!("the disk of {} {condition}", broker.describe());
    let largest_topics = list_largest_topics(context, broker);
    if !largest_topics.is_empty() {
        let sizes =
            largest_topics.iter().map(|(name, bytes)| format!("{name} {}", ByteSize(*bytes)));
        let owner = if context.scope.tenant.is_some() { "your" } else { "its" };
        problem += &format!("; {owner} largest topics: {}", Vec::from_iter(sizes).join(", "));
    }
    let setting = match broker.namespace {
        _ if broker.report.is_hub => "spec.hubs.storage.size",
        Some(_) => "spec.sidecar.diskLimit",
        None => "--max-disk-bytes",
    };
    let fix = format!(
        "Consume or empty the deepest channels of the largest topics, shorten their retention, or raise {setting}."
    );
    let command =
        largest_topics.first().and_then(|(name, _)| build_nsqctl_command(&["status"], &[name]));
    Finding::new(code, problem, fix)
        .with_subject(Subject::from_broker(&broker.report.name))
        .with_command(command)
}

/// Returns the names and sizes of the largest topics on the disk of `broker` that the caller may see.
fn list_largest_topics<'a>(context: Context<'a>, broker: &BrokerState<'a>) -> Vec<(&'a str, u64)> {
    let mut sources = vec![broker.report];
    if let Some(hub) = get_ordinal(broker) {
        // A hub also stores the topics of the shards that it follows.
        let shards = context.state.shards.iter();
        let shards = shards.filter(|shard| shard.replicas.iter().any(|replica| replica.hub == hub));
        let leaders = BTreeSet::from_iter(shards.filter_map(|shard| shard.live_leader));
        let is_leader = |other: &&BrokerState| {
            get_ordinal(other).is_some_and(|other| other != hub && leaders.contains(&other))
        };
        sources.extend(context.state.brokers.iter().filter(is_leader).map(|other| other.report));
    }
    let mut sizes = BTreeMap::<_, u64>::new();
    for topic in sources.into_iter().flat_map(|report| &report.topics) {
        if topic.log_bytes > 0
            && is_durable(topic)
            && context.scope.may_see_queue(&topic.name, None)
        {
            let size = sizes.entry(topic.name.as_str()).or_default();
            *size = size.saturating_add(topic.log_bytes);
        }
    }
    let mut sizes = Vec::from_iter(sizes);
    sizes.sort_by_key(|(_, bytes)| Reverse(*bytes));
    sizes.truncate(MAX_LISTED_TOPICS);
    sizes
}

/// An ephemeral topic is stored in memory, and discards what does not fit.
fn is_durable(topic: &TopicReport) -> bool {
    name::is_valid(&topic.name) && !name::is_ephemeral(&topic.name)
}

fn get_ordinal(broker: &BrokerState) -> Option<u32> {
    parse_ordinal(&broker.report.name).filter(|_| broker.report.is_hub)
}
