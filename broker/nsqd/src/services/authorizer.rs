//! The reasons for denying access, and a cache of the decisions that allow publishing.

use std::collections::BTreeSet;
use std::net::IpAddr;

use nsq_auth::{Denial, Principal};
use tokio::sync::watch;

/// Why a client or a sidecar may not use a topic. Its text is sent to that peer.
#[derive(Debug, thiserror::Error)]
pub enum AccessDenied {
    #[error(transparent)]
    Rights(#[from] Denial),
    #[error(
        "the client at {address} may not use the topic {topic} at this sidecar: its \
         spec.access restricts it; connect to a hub, or to the pod's own sidecar at 127.0.0.1"
    )]
    ForeignSidecar { address: IpAddr, topic: String },
    #[error(
        "{principal} may not subscribe to the topic {topic} through a sidecar of release 0.1.0: \
         its spec.access restricts it; replace the pod"
    )]
    ReleasedSidecar { principal: Principal, topic: String },
    #[error("cannot check the rights of {0}: the broker has not received the catalog")]
    NoCatalog(Principal),
    #[error(transparent)]
    Address(super::allowlist::AddressDenied),
    #[error(transparent)]
    Quota(#[from] nsq_settings::QuotaExceeded),
}

/// The topics that one connection is known to be allowed to publish to.
#[derive(Debug)]
pub struct PublishCache {
    access_changes: watch::Receiver<()>,
    topics: BTreeSet<String>,
    max_topic_count: usize,
}

impl PublishCache {
    /// Creates a cache that each of `access_changes` invalidates.
    pub fn new(access_changes: watch::Receiver<()>, max_topic_count: usize) -> Self {
        Self { access_changes, topics: BTreeSet::new(), max_topic_count }
    }

    /// Whether the last decision for `topic` allowed it, and is still valid. It takes no lock.
    #[inline]
    pub fn contains(&self, topic: &str) -> bool {
        !self.is_stale() && self.topics.contains(topic)
    }

    /// If the access rules have changed, empties the cache and returns its topics. Call it before
    /// each decision that is passed to [`Self::insert`].
    pub fn take_if_stale(&mut self) -> Option<BTreeSet<String>> {
        self.is_stale().then(|| self.take_topics())
    }

    /// Empties the cache and returns its topics.
    pub fn take_topics(&mut self) -> BTreeSet<String> {
        self.access_changes.mark_unchanged();
        std::mem::take(&mut self.topics)
    }

    /// Records that publishing to `topic` is allowed.
    pub fn insert(&mut self, topic: &str) {
        if self.topics.len() >= self.max_topic_count {
            self.topics.pop_first();
        }
        self.topics.insert(topic.to_owned());
    }

    #[inline]
    fn is_stale(&self) -> bool {
        self.access_changes.has_changed().unwrap_or(true)
    }
}
