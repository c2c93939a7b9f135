//! The control frames that discovery and a broker exchange, in JSON.

mod blockers;
mod declared_topics;
mod merge;

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;

use nsq_protocol::name::is_ephemeral;
use serde::{Deserialize, Serialize};

use crate::{AdminRequest, AdminResponse, AuditRecord, ReplicaStatus, ShardDirectory, ShardRecord};
use nsq_auth::AllowlistDelta;
use nsq_catalog::{AdminError, DesiredState, RetainedOwners};
use nsq_settings::{FlowLimit, is_default};

pub use blockers::{BlockedKey, HungConsumer, StorageLimit};

/// A control frame from discovery to a broker.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum ToBroker {
    /// Only hubs apply it. It is idempotent, and an older revision is ignored.
    #[serde(rename = "Declare")]
    SetDesiredState(Arc<DesiredState>),
    /// The response has the same request id. Sidecars reject all but [`AdminRequest::Clients`].
    #[serde(rename = "Call")]
    AdminRequest {
        #[serde(rename = "number")]
        request_id: u64,
        #[serde(rename = "call")]
        request: AdminRequest,
        /// The shard whose leader must handle it. `None` is the broker that serves the client ports.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        shard: Option<u32>,
    },
    /// Excludes this broker from the topic's lookups for 45 seconds.
    Tombstone { topic: String },
    /// Updates the allowlist of client addresses, which is empty at the start of each link.
    #[serde(rename = "Admit")]
    UpdateAllowlist(AllowlistDelta),
    /// The link addresses of all hubs, which DNS may lag behind. They apply until the next such
    /// frame or the end of the link. It requires [`crate::HUB_ADDRESSES_VERSION`].
    HubAddresses(BTreeSet<SocketAddr>),
    /// Sent to a hub first, after each change, and after each of its proposals. It requires
    /// [`crate::REPLICATION_VERSION`].
    Shards(Arc<ShardDirectory>),
    /// Makes this hub's replica of `shard` the leader and the only in-sync replica, even if it
    /// lacks committed writes. It has no effect unless the shard's record has `version`.
    ForcePromotion { shard: u32, version: u64 },
}

/// A control frame from a broker to discovery.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum FromBroker {
    /// Sent first, then soon after topics, channels or the revision change, and at most once a
    /// second when only statistics change.
    Report(Report),
    /// Sent instead of a report that equals the previous one, as a heartbeat.
    Unchanged,
    /// The response to the [`ToBroker::AdminRequest`] with the same request id.
    #[serde(rename = "Answered")]
    AdminResponse {
        #[serde(rename = "number")]
        request_id: u64,
        #[serde(rename = "outcome")]
        result: Result<AdminResponse, AdminError>,
    },
    /// From a hub: stores `record` if its version follows that of the stored one. It may be
    /// repeated, and its only response is the next [`ToBroker::Shards`].
    ProposeRecord { shard: u32, record: ShardRecord },
    /// From a hub: a request to its own HTTP API. Each new link repeats the recent ones. It requires
    /// [`crate::AUDIT_VERSION`].
    Audit(AuditRecord),
}

/// A broker's identity, state and statistics.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Report {
    /// The pod's name in a cluster, and otherwise the host's.
    pub name: String,
    pub is_hub: bool,
    pub tcp_port: u16,
    pub http_port: u16,
    /// The newest [`DesiredState::revision`] in effect here, or 0 before the first.
    pub revision: u64,
    /// The broker is shutting down, or is a decommissioning hub, whose ordinal is at least
    /// [`DesiredState::hubs`].
    #[serde(rename = "leaving")]
    pub is_draining: bool,
    /// The number of items to hand off before the volume may be deleted: unfinished messages,
    /// retained messages and deduplication keys. For the first alone, see
    /// [`Self::count_unfinished_messages`].
    pub unfinished: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub disk_used: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub disk_limit: Option<u64>,
    /// The latest disk error, until the failed operation succeeds.
    #[serde(default, skip_serializing_if = "is_default")]
    #[serde(rename = "fault")]
    pub disk_error: Option<String>,
    /// A shard omits the topics that [`Self::add_declared_topics`] restores.
    pub topics: Vec<TopicReport>,
    /// The shard whose messages this report counts. It is `None` for a sidecar, for a hub's
    /// unreplicated store, and for a hub without [`crate::REPLICATION_VERSION`].
    #[serde(default, skip_serializing_if = "is_default")]
    pub shard: Option<u32>,
    /// The other brokers in a hub's process, which have no client port of their own: the shards
    /// that it leads for other hubs, and its unreplicated store unless that is unused.
    #[serde(default, skip_serializing_if = "is_default")]
    pub hosted: Vec<Report>,
    /// The replicas on a hub's volume.
    #[serde(default, skip_serializing_if = "is_default")]
    pub replicas: Vec<ReplicaStatus>,
    /// From a hub: the owners that discovery cannot read from the desired state.
    #[serde(default, skip_serializing_if = "is_default")]
    pub retained_owners: RetainedOwners,
    /// Whether a hub's catalog, and so `retained_owners`, is still incomplete.
    #[serde(default, skip_serializing_if = "is_default")]
    pub lacks_history: bool,
}

impl Report {
    /// Counts the messages that are queued, in flight or deferred in durable topics and channels.
    pub fn count_unfinished_messages(&self) -> u64 {
        let topics = self.topics.iter().filter(|topic| !is_ephemeral(&topic.name));
        let counts = topics.flat_map(|topic| {
            let channels = topic.channels.iter().filter(|channel| !is_ephemeral(&channel.name));
            channels
                .flat_map(|channel| [channel.depth, channel.in_flight, channel.deferred])
                .chain([topic.depth])
        });
        counts.fold(0, u64::saturating_add)
    }
}

/// The state and statistics of a topic at one broker.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct TopicReport {
    pub name: String,
    pub tombstoned: bool,
    /// Messages that wait for a first channel, for a hub, or for the topic to be unpaused.
    pub depth: u64,
    /// The number of items still to hand off to the new home hub, if the topic is migrating from here.
    #[serde(rename = "unmoved")]
    pub unmigrated_count: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub paused: bool,
    /// The oldest queued message's timestamp. An age would change the report of an idle broker.
    #[serde(default, skip_serializing_if = "is_default")]
    pub oldest: Option<u64>,
    /// A hub's count includes its sidecars', because theirs are lost with their pods.
    #[serde(default, skip_serializing_if = "is_default")]
    pub published: u64,
    /// Messages that are kept for a rewind or a redrive, finished or not.
    #[serde(default, skip_serializing_if = "is_default")]
    pub retained: u64,
    /// Whether the catalog restricts the topic, which it may do after its Topic is deleted.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_restricted: bool,
    /// The size of the log.
    #[serde(default, skip_serializing_if = "is_default")]
    pub log_bytes: u64,
    /// The limit at which publishes are being rejected.
    #[serde(default, skip_serializing_if = "is_default")]
    pub storage_limit: Option<StorageLimit>,
    pub channels: Vec<ChannelReport>,
}

/// The state and statistics of a channel at one broker.
///
/// Summed over a cluster's brokers, `depth`, `in_flight` and `deferred` count a message once.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct ChannelReport {
    pub name: String,
    pub depth: u64,
    pub in_flight: u64,
    pub deferred: u64,
    /// The number of consumers connected to this broker. One client may be connected to many brokers.
    pub consumers: u32,
    pub orphaned: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub paused: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub oldest: Option<u64>,
    /// Since when a queued message has been due, without any delay that it had.
    #[serde(default, skip_serializing_if = "is_default")]
    pub due_since: Option<u64>,
    /// When the next deferred message is due.
    #[serde(default, skip_serializing_if = "is_default")]
    pub next_due_time: Option<u64>,
    /// The setting that keeps queued messages from a ready consumer.
    #[serde(default, skip_serializing_if = "is_default")]
    pub limited_by: Option<FlowLimit>,
    /// Counted like [`TopicReport::published`].
    #[serde(default, skip_serializing_if = "is_default")]
    pub finished: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub requeued: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub timed_out: u64,
    /// The part of `depth` with each priority, if the channel has `priority`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub priority_depths: Option<nsq_settings::PriorityDepths>,
    /// The part of `consumers` at RDY 0.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unready_consumers: u32,
    /// The first few, by descending number of messages in flight.
    #[serde(default, skip_serializing_if = "is_default")]
    pub hung_consumers: Vec<HungConsumer>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub blocked_key: Option<Box<BlockedKey>>,
    /// The unfinished messages of the dead-letter topic that failed in this channel.
    #[serde(default, skip_serializing_if = "is_default")]
    pub dead_letters: u64,
}
