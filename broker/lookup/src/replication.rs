//! The state of a cluster's shards, and the conditions of a forced promotion.

use std::collections::BTreeSet;

use nsq_catalog::{AdminError, parse_ordinal};
use nsq_peer::ShardSummary;

/// The state of replication. It is empty for a standalone broker.
#[derive(Debug, Default)]
pub struct ReplicationSummary {
    /// Each shard that is desired, recorded or served, in ascending order.
    pub shards: Vec<ShardSummary>,
    /// The names of the reachable hubs that support replication.
    pub replicating_hubs: BTreeSet<String>,
    /// Whether the shards' records are being rebuilt, so that none can change.
    pub are_records_lost: bool,
}

/// A request that the replica of `shard` on `hub` lead, even if it lacks committed writes.
#[derive(Clone, Copy, Debug)]
pub struct Promotion {
    pub shard: u32,
    pub hub: u32,
    /// The version of the record on which the caller has based its decision.
    pub version: u64,
}

impl ReplicationSummary {
    /// Fails if a shard that may store messages is not among `served_shards`, which are hub names.
    pub(crate) fn check_all_served(&self, served_shards: &[String]) -> Result<(), AdminError> {
        let is_served = |shard| served_shards.iter().any(|name| parse_ordinal(name) == Some(shard));
        let mut started = self.shards.iter().filter(|summary| !summary.is_retired);
        match started.find(|summary| !is_served(summary.shard)) {
            Some(ShardSummary { shard, .. }) => Err(AdminError::Unavailable(format!(
                "shard {shard} has no reachable leader; send the request to one hub directly"
            ))),
            None => Ok(()),
        }
    }

    /// Checks that `promotion` is possible, and that the shard cannot recover without it.
    pub(crate) fn check_promotion(&self, promotion: Promotion) -> Result<(), AdminError> {
        let Promotion { shard, hub, version } = promotion;
        let reject = |cause| Err(AdminError::Invalid(cause));
        let summary = self.shards.iter().find(|summary| summary.shard == shard);
        let Some(summary) = summary.filter(|summary| summary.leader.is_some()) else {
            return reject(format!("shard {shard} has never started, or is retired"));
        };
        if summary.version != version {
            let current = summary.version;
            return reject(format!(
                "the record of shard {shard} has version {current}, not {version}"
            ));
        }
        if let Some(replica) = summary.replicas.iter().find(|replica| replica.is_in_sync) {
            return reject(format!(
                "shard {shard} has a reachable in-sync replica on hub {}, which leads it without \
                 a forced promotion",
                replica.hub
            ));
        }
        if self.are_records_lost {
            return Err(AdminError::Unavailable(
                "the shards' records are lost, and are rebuilt once all hubs have reported".into(),
            ));
        }
        if !self.replicating_hubs.iter().any(|name| parse_ordinal(name) == Some(hub)) {
            return Err(AdminError::Unavailable(format!(
                "hub {hub} is unreachable, or does not support replication"
            )));
        }
        if !summary.replicas.iter().any(|replica| replica.hub == hub) {
            return reject(format!("hub {hub} has no replica of shard {shard}"));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use nsq_peer::{ReplicaState, ReplicaSummary};

    use super::*;

    /// Hub 0, the leader of shard 0, is down. Hub 1 has a replica, and hub 2 has none.
    fn create_summary(is_in_sync: bool) -> ReplicationSummary {
        let replica = ReplicaSummary {
            hub: 1,
            state: ReplicaState::OutOfSync,
            is_in_sync,
            stored_bytes: 0,
            lag_bytes: None,
            last_in_sync_time: None,
            error: None,
        };
        let replicas = vec![replica];
        ReplicationSummary {
            shards: vec![
                ShardSummary { version: 4, leader: Some(0), replicas, ..Default::default() },
                ShardSummary { shard: 3, version: 4, is_retired: true, ..Default::default() },
            ],
            replicating_hubs: ["main-hub-1", "main-hub-2"].map(str::to_owned).into(),
            are_records_lost: false,
        }
    }

    #[test]
    fn promotion_is_rejected_with_its_cause() {
        let promotion = Promotion { shard: 0, hub: 1, version: 4 };
        assert!(create_summary(false).check_promotion(promotion).is_ok());
        let lost = ReplicationSummary { are_records_lost: true, ..create_summary(false) };
        for (summary, promotion, expected) in [
            (create_summary(true), promotion, "reachable in-sync replica on hub 1"),
            (create_summary(false), Promotion { version: 3, ..promotion }, "version 4, not 3"),
            (create_summary(false), Promotion { hub: 2, ..promotion }, "hub 2 has no replica"),
            (create_summary(false), Promotion { hub: 0, ..promotion }, "hub 0 is unreachable"),
            (create_summary(false), Promotion { shard: 3, ..promotion }, "is retired"),
            (create_summary(false), Promotion { shard: 9, ..promotion }, "has never started"),
            (lost, promotion, "records are lost"),
        ] {
            let message = summary.check_promotion(promotion).unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }

    #[test]
    fn every_shard_that_is_not_retired_must_be_served() {
        let check = |name: &str| create_summary(false).check_all_served(&[name.to_owned()]);
        assert!(check("main-hub-0").is_ok());
        assert!(check("main-hub-10").unwrap_err().to_string().starts_with("shard 0 has no"));
    }
}
