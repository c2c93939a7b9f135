//! The reasons for which a hub rejects a handoff.

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

/// Why a hub did not accept the batches of a handoff. The order of variants and fields is fixed.
///
/// A peer of link version 2 receives the `Display` text. It logs a rejection whenever the text
/// before the first colon changes, so that part contains no values.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize, thiserror::Error)]
pub enum RejectReason {
    #[error("sequence gap in the handoff stream: expected {expected}, received {received}")]
    SequenceGap { expected: u64, received: u64 },
    #[error("the hub is shutting down or decommissioning, or is not the topic's home hub")]
    WrongHub,
    /// `cursor` describes the cursor that is full, and `limit` names the setting.
    #[error("the topic is full: {cursor} is at its limits.{limit}")]
    TopicLimit { cursor: String, limit: String },
    #[error(
        "too many deferred messages: the hub holds {deferred_count}, the maximum that \
         --max-deferred and its memory allow"
    )]
    DeferredLimit { deferred_count: u64 },
    #[error("out of memory: the hub is near its memory limit of {} MiB", limit_bytes >> 20)]
    MemoryLimit { limit_bytes: u64 },
    #[error(
        "disk full: the topic uses {}, and all topics {} of at most {}{}{}",
        ByteSize(*.topic_bytes),
        ByteSize(*.used_bytes),
        ByteSize(*.limit_bytes),
        .follower_hub.map(|hub| format!(" on the volume of hub {hub}, a follower of this shard")).unwrap_or_default(),
        if *.is_node_disk_low { ", since the node's disk is near the kubelet's eviction threshold" } else { "" }
    )]
    DiskFull {
        topic_bytes: u64,
        used_bytes: u64,
        limit_bytes: u64,
        is_node_disk_low: bool,
        follower_hub: Option<u32>,
    },
    #[error("cannot open the topic: {cause}")]
    OpenFailed { cause: String },
    #[error("cannot write to the log: {cause}")]
    WriteFailed { cause: String },
    #[error("cannot flush the log")]
    FlushFailed,
    #[error("the topic was deleted")]
    TopicDeleted,
    /// The text that a hub of link version 2 sent.
    #[error("{0}")]
    Unclassified(String),
    #[error("no quorum: too few in-sync replicas of shard {shard} are reachable to commit")]
    NoQuorum { shard: u32 },
    #[error("unauthorized: {denial}")]
    Unauthorized { denial: String },
    /// `cause` names the namespace and its limit.
    #[error("{cause}")]
    QuotaExceeded { cause: String },
}
