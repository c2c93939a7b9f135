//! Checks whether the replicas of each shard are on different nodes and in several zones.

use std::collections::{BTreeMap, BTreeSet};

use nsq_api::names::ClusterId;
use nsq_discovery::overview::ShardSummary;

use super::conditions::{ConditionUpdate, Reason};

/// Where a cluster's pods run.
#[derive(Debug, Default)]
pub struct Topology {
    /// The node of each hub that has an address, by ordinal.
    pub hub_nodes: BTreeMap<u32, String>,
    /// The zone of each node that has one, and that runs a hub or a discovery pod.
    pub node_zones: BTreeMap<String, String>,
}

/// Returns the `Spread` condition, or `None` while the node of a replica is unknown.
pub fn evaluate_spread(
    id: &ClusterId,
    shards: &[ShardSummary],
    topology: &Topology,
) -> Option<ConditionUpdate> {
    if let Some(update) = shards.iter().find_map(|shard| check_nodes(id, shard, topology)) {
        return Some(update);
    }
    let mut desired_hubs = shards.iter().flat_map(|shard| &shard.desired_hubs);
    desired_hubs.all(|hub| topology.hub_nodes.contains_key(hub)).then(|| {
        (shards.iter().find_map(|shard| check_zones(shard, topology))).unwrap_or_else(|| {
            Reason::Spread.with_message("no two replicas of a shard share a node")
        })
    })
}

fn check_nodes(
    id: &ClusterId,
    shard: &ShardSummary,
    topology: &Topology,
) -> Option<ConditionUpdate> {
    let mut hubs_by_node = BTreeMap::new();
    shard.desired_hubs.iter().find_map(|hub| {
        let node = topology.hub_nodes.get(hub)?;
        let other = hubs_by_node.insert(node, *hub)?;
        Some(Reason::SharedNode.with_message(format!(
            "{} and {} have replicas of shard {} and both run on node {node}, so they can fail \
             together; add a node, and move one of these hubs to it",
            id.hub_pod_name(other),
            id.hub_pod_name(*hub),
            shard.shard
        )))
    })
}

fn check_zones(shard: &ShardSummary, topology: &Topology) -> Option<ConditionUpdate> {
    let get_zone = |hub| topology.node_zones.get(topology.hub_nodes.get(hub)?);
    let zones: BTreeSet<_> = shard.desired_hubs.iter().map(get_zone).collect::<Option<_>>()?;
    let zone = zones.first().filter(|_| zones.len() == 1 && shard.desired_hubs.len() > 1)?;
    let other_zone = topology.node_zones.values().find(|other| other != zone)?;
    Some(Reason::SingleZone.with_message(format!(
        "every replica of shard {} is in zone {zone}; move one of its hubs to another, such as \
         {other_zone}",
        shard.shard
    )))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::decisions::in_sync_replicas::create_shards;
    use crate::decisions::parse_yaml;

    fn evaluate(layouts: &[&str], hub_nodes: &str, node_zones: &str) -> Option<String> {
        let id = ClusterId { namespace: "shop".to_owned(), name: "main".to_owned() };
        let topology =
            Topology { hub_nodes: parse_yaml(hub_nodes), node_zones: parse_yaml(node_zones) };
        evaluate_spread(&id, &create_shards(layouts), &topology).map(|update| update.to_string())
    }

    #[test]
    fn condition_names_the_shared_node_or_zone() {
        for (layouts, hub_nodes, node_zones, expected) in [
            (["LS", "SL"], "{0: a, 1: b}", "{}", "Spread"),
            (["LS", "SL"], "{0: a, 1: a}", "{}", "SharedNode: main-hub-0 and main-hub-1 have"),
            (["L.", ".L"], "{0: a, 1: a}", "{a: x, b: z}", "Spread"),
            (["LS", "SL"], "{0: a, 1: b}", "{a: x, b: z}", "Spread"),
            (["LS", "SL"], "{0: a, 1: b}", "{a: x, b: x}", "Spread"),
            (["LS", "SL"], "{0: a, 1: b}", "{a: x, b: x, c: z}", "SingleZone: every replica of"),
        ] {
            let actual = evaluate(&layouts, hub_nodes, node_zones).unwrap();
            assert!(actual.starts_with(expected), "{hub_nodes} {node_zones}: {actual}");
        }
    }

    #[test]
    fn hub_without_a_node_is_inconclusive() {
        assert_eq!(evaluate(&["L-", "L-"], "{0: a}", "{}"), None);
    }
}
