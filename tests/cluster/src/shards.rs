//! The state of replication, as discovery reports it.

use nsq_peer::ShardSummary;
use serde_json::Value;

use crate::{Kubectl, wait_for};

impl Kubectl {
    /// Returns the arguments with which kubectl requests `/shards` from a discovery pod. That pod
    /// may be on a failed node, so the request has a short timeout.
    pub(crate) fn build_shards_query(&self) -> String {
        let service = format!("/api/v1/namespaces/{}/services/main-lookup:4161", self.namespace);
        format!("get --request-timeout=2s --raw {service}/proxy/shards")
    }

    /// Waits until `condition` is true for the shards that are not retired, and returns them.
    #[track_caller]
    pub fn wait_for_shards(
        &self,
        description: &str,
        condition: impl Fn(&[ShardSummary]) -> bool,
    ) -> Vec<ShardSummary> {
        wait_for(|| {
            let body = self.try_run(&self.build_shards_query(), "")?;
            let mut response: Value = serde_json::from_str(&body).unwrap();
            let mut shards: Vec<ShardSummary> =
                serde_json::from_value(response["shards"].take()).unwrap();
            shards.retain(|shard| !shard.is_retired);
            if !shards.is_empty() && condition(&shards) {
                return Ok(shards);
            }
            Err(format!("expected that {description}, but the shards are {shards:#?}"))
        })
    }

    /// Waits until each hub leads its own shard, and every replica is reachable and in sync.
    #[track_caller]
    pub fn wait_until_in_sync(&self) -> Vec<ShardSummary> {
        let is_in_sync = |shard: &ShardSummary| {
            let has_replica = |hub: &u32| {
                shard.replicas.iter().any(|replica| replica.hub == *hub && replica.is_in_sync)
            };
            shard.live_leader == Some(shard.shard)
                && shard.has_quorum
                && shard.desired_hubs.iter().all(has_replica)
        };
        self.wait_for_shards("each hub leads its shard, with all replicas in sync", |shards| {
            shards.iter().all(is_in_sync)
        })
    }

    /// Waits until every shard commits writes, and none has `failed_hub` in its in-sync set.
    #[track_caller]
    pub fn wait_for_failover(&self, failed_hub: u32) -> Vec<ShardSummary> {
        let has_failed_over = |shard: &ShardSummary| {
            shard.has_quorum
                && shard.live_leader == shard.leader
                && !shard.in_sync_hubs.contains(&failed_hub)
        };
        self.wait_for_shards(&format!("every shard commits without hub {failed_hub}"), |shards| {
            shards.iter().all(has_failed_over)
        })
    }
}
