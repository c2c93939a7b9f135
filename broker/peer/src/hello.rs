//! The first frame of a link, and the negotiation of the link version.
//!
//! Each version adds frames that a peer of the previous version would misread.

use std::collections::BTreeMap;

use nsq_settings::is_default;
use serde::{Deserialize, Serialize};

/// The oldest supported version: that of release 0.1.0.
const MIN_VERSION: u32 = 2;

/// The newest supported version.
const MAX_VERSION: u32 = 3;

/// The first version in which discovery sends the hubs' addresses to brokers.
pub const HUB_ADDRESSES_VERSION: u32 = 3;

/// The first version in which a hub tells a downstream broker which messages to deliver in
/// isolation, and that broker reports which were in flight together when a client disconnected.
pub const ISOLATION_VERSION: u32 = 3;

/// The first version in which [`crate::HandoffOptions`] follow a handoff.
pub const HANDOFF_OPTIONS_VERSION: u32 = 3;

/// The first version in which a hub rejects a handoff with a [`crate::RejectReason`], not text.
pub const REJECT_REASON_VERSION: u32 = 3;

/// The first version in which hubs replicate shards, and a link can be to any shard of a hub.
pub const REPLICATION_VERSION: u32 = 3;

/// The first version in which a sidecar serves a restricted topic only to its own pod.
pub const RIGHTS_VERSION: u32 = 3;

/// The first version with [`LinkPurpose::Tunnel`].
pub const TUNNEL_VERSION: u32 = 3;

/// The first version in which a hub sends [`crate::AuditRecord`]s to discovery.
pub const AUDIT_VERSION: u32 = 3;

/// From this version, a large catalog delta may be sent in parts.
pub const CATALOG_PARTS_VERSION: u32 = 3;

/// The sender's name and the link versions that it supports. It is encoded as JSON.
#[derive(Debug, Deserialize, Serialize)]
pub struct Hello {
    #[serde(rename = "version")]
    min_version: u32,
    #[serde(rename = "newest")]
    max_version: u32,
    /// A broker's `--name`, which for a hub ends in its ordinal.
    pub name: String,
    /// What the end that opened the link requests. It requires [`REPLICATION_VERSION`].
    #[serde(default, skip_serializing_if = "is_default")]
    pub purpose: LinkPurpose,
    /// The shard whose broker opened the link. It is trusted only with a hub's certificate.
    #[serde(default, skip_serializing_if = "is_default")]
    pub shard: Option<u32>,
}

/// The part of a hub's process that a link is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub enum LinkPurpose {
    /// The shard with the hub's own ordinal. Only this link reports changes to [`ShardEpochs`], and
    /// it waits while another hub leads that shard.
    #[default]
    Front,
    /// This shard, which the hub leads for another hub.
    Shard(u32),
    /// The hub's local broker, which stores handoffs that no shard can commit.
    UnreplicatedStore,
    /// The replication driver of the hub with this ordinal.
    Replication(u32),
    /// The hub's TCP protocol, for a user whom discovery has authenticated.
    Tunnel,
}

/// The epoch of each shard that a hub leads.
///
/// From [`REPLICATION_VERSION`], a hub starts a link to a shard by sending it in JSON, repeatedly until it
/// contains the requested shard. Data frames follow.
pub type ShardEpochs = BTreeMap<u32, u64>;

/// The error of a handshake in which the two ends support no common link version.
#[derive(Debug, thiserror::Error)]
#[error(
    "no common link version: peer {peer_name:?} supports {min_version} to {max_version}, and this \
     process {MIN_VERSION} to {MAX_VERSION}; upgrade the older one"
)]
pub struct VersionMismatch {
    peer_name: String,
    min_version: u32,
    max_version: u32,
}

impl Hello {
    /// Creates the `Hello` that this process sends.
    pub fn new(name: &str) -> Self {
        Self {
            min_version: MIN_VERSION,
            max_version: MAX_VERSION,
            name: name.to_owned(),
            purpose: LinkPurpose::Front,
            shard: None,
        }
    }

    /// Creates the `Hello` that opens a link for `purpose`, from the broker of `shard` if it has one.
    pub fn with_purpose(name: &str, purpose: LinkPurpose, shard: Option<u32>) -> Self {
        Self { purpose, shard, ..Self::new(name) }
    }

    /// Returns the newest version that both the sender of `self` and this process support.
    pub fn negotiate_version(&self) -> Result<u32, VersionMismatch> {
        let Self { min_version, max_version, ref name, .. } = *self;
        let version = max_version.min(MAX_VERSION);
        if version < min_version.max(MIN_VERSION) {
            return Err(VersionMismatch { peer_name: name.clone(), min_version, max_version });
        }
        Ok(version)
    }
}
