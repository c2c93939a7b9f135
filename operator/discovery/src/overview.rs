//! The `/overview` API, from which the operator reads a cluster's state.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use nsq_api::{ChannelStats, ClusterStats, TopicStats};
pub use nsq_peer::{ReplicaState, ReplicaSummary, ShardSummary};
use serde::{Deserialize, Serialize};

/// The path that serves an [`Overview`].
pub const OVERVIEW_PATH: &str = "/overview";

/// With this query parameter, the response is delayed while [`Overview::digest`] equals its value.
pub const DIGEST_PARAM: &str = "unlike";

/// With this query parameter set to `false`, [`Overview::stats`] is empty. It is large in a large cluster.
pub const STATS_PARAM: &str = "include_stats";

/// The maximum delay of a response.
pub const LONG_POLL_TIMEOUT: Duration = Duration::from_secs(5);

/// The response of [`OVERVIEW_PATH`].
#[derive(Debug, Deserialize, Serialize)]
pub struct Overview {
    /// The result of [`Convergence::compute_digest`].
    pub digest: u32,
    pub convergence: Convergence,
    #[serde(rename = "figures")]
    pub stats: Stats,
}

/// How far the brokers have converged on the desired state. Message traffic does not change it.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Convergence {
    /// The revision of the desired state that discovery has read.
    #[serde(rename = "declared")]
    pub desired_revision: u64,
    /// The latest revision that every broker has applied.
    #[serde(rename = "reached")]
    pub applied_revision: u64,
    /// The lowest revision of the sidecars in each namespace where that is below `desired_revision`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub lagging_namespaces: BTreeMap<String, u64>,
    /// The latest revision that every hub has applied, if that is above `applied_revision`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hub_revision: Option<u64>,
    /// Descriptions of the first few brokers that have not applied `desired_revision`.
    #[serde(rename = "lagging")]
    pub lagging_brokers: Vec<String>,
    /// The pod names of the hubs that have applied a revision and are not being decommissioned.
    pub serving_hubs: BTreeSet<String>,
    /// The pod names of the hubs that have applied `desired_revision`, are being decommissioned,
    /// and store no messages. With replication, the hub's shard must also be retired, in which case
    /// the hub may be down, and the hub must be in no in-sync set.
    #[serde(rename = "emptied_hubs")]
    pub drained_hubs: BTreeSet<String>,
    /// The migrating topics whose previous home hub has applied `desired_revision` and has
    /// transferred all their data.
    #[serde(rename = "moved")]
    pub migrated_topics: BTreeSet<String>,
    /// Each shard that is desired, recorded or served, in ascending order and
    /// [without statistics](ShardSummary::without_stats). It is empty until discovery has read the
    /// records.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub shards: Vec<ShardSummary>,
    /// The pod names of the reachable hubs that support replication.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub replicating_hubs: BTreeSet<String>,
    /// Whether the shards' ConfigMap is absent, invalid or older than a hub's record, so that
    /// proposals are rejected until it is rebuilt.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub are_records_lost: bool,
}

/// The statistics for the status of an NsqCluster and its Topics and Channels.
#[derive(Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Stats {
    pub cluster: ClusterStats,
    pub topics: BTreeMap<String, TopicOverview>,
    /// [`Convergence::shards`], with the replicas' sizes and lag.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub shards: Vec<ShardSummary>,
    /// The ordinals of the hubs whose unreplicated store has messages.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub hubs_with_unreplicated_messages: BTreeSet<u32>,
}

/// The statistics of one topic and its channels.
#[derive(Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct TopicOverview {
    #[serde(rename = "figures")]
    pub stats: TopicStats,
    pub channels: BTreeMap<String, ChannelStats>,
}

impl Convergence {
    /// Returns the latest revision that the hubs and the sidecars in `namespaces` have applied.
    pub fn find_applied_revision<'a>(&self, namespaces: impl Iterator<Item = &'a str>) -> u64 {
        let revisions = namespaces.filter_map(|name| self.lagging_namespaces.get(name).copied());
        revisions.fold(self.hub_revision.unwrap_or(self.applied_revision), u64::min)
    }

    /// Returns a checksum that is equal in every discovery pod, so any of them can serve the next
    /// poll.
    pub fn compute_digest(&self) -> u32 {
        crc32fast::hash(&serde_json::to_vec(self).expect("integers and strings always serialize"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_keeps_the_released_field_names() {
        assert_eq!((OVERVIEW_PATH, DIGEST_PARAM), ("/overview", "unlike"));
        let channel =
            serde_json::json!({ "depth": 7, "inFlight": 8, "deferred": 9, "consumers": 10 });
        let expected = serde_json::json!({
            "digest": 1,
            "convergence": {
                "declared": 3,
                "reached": 2,
                "lagging": ["hub 1"],
                "serving_hubs": ["main-hub-0"],
                "emptied_hubs": ["main-hub-2"],
                "moved": ["orders"],
            },
            "figures": {
                "cluster": { "sidecars": 1, "depth": 2, "consumers": 3 },
                "topics": { "orders": {
                    "figures": { "brokers": 4, "channels": 5, "depth": 6 },
                    "channels": { "billing": channel },
                } },
            },
        });
        let overview: Overview = serde_json::from_value(expected.clone()).unwrap();
        assert_eq!(serde_json::to_value(overview).unwrap(), expected);
    }

    #[test]
    fn digest_matches_the_released_version() {
        let json = r#"{"declared":0,"reached":0,"lagging":[],"serving_hubs":[],"emptied_hubs":[],"moved":[]}"#;
        assert_eq!(Convergence::default().compute_digest(), crc32fast::hash(json.as_bytes()));
    }
}
