use std::io;

use bytesize::ByteSize;

/// The error of [`Log::append`](super::Log::append).
#[derive(Debug, thiserror::Error)]
pub enum AppendError {
    /// The append would exceed the quota.
    #[error(
        "disk full: this topic uses {}, and all topics use {} of at most {}{}{}",
        ByteSize(*.log_bytes),
        ByteSize(*.total_bytes),
        ByteSize(*.limit_bytes),
        .follower_hub.map(|hub| format!(" on the volume of hub {hub}, a follower of this shard")).unwrap_or_default(),
        if *.is_node_disk_low { ", since the node's disk is near the kubelet's eviction threshold" } else { "" }
    )]
    Full {
        log_bytes: u64,
        total_bytes: u64,
        limit_bytes: u64,
        is_node_disk_low: bool,
        /// `None` if the local volume is the full one.
        follower_hub: Option<u32>,
    },
    /// The append would exceed the [`crate::NamespaceQuota`].
    #[error(
        "quota exceeded: the topics of the namespace {namespace} use {} of this shard, and \
         spec.members.quotas.{namespace}.disk allows {}",
        ByteSize(*.used_bytes),
        ByteSize(*.limit_bytes)
    )]
    NamespaceFull { namespace: String, used_bytes: u64, limit_bytes: u64 },
    /// A file operation failed.
    #[error("cannot write: {0}")]
    Io(io::Error),
}

/// Not `#[from]`, which would print the cause a second time as the error's source.
impl From<io::Error> for AppendError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}
