#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use nsq_catalog::{CatalogKey, CatalogUpdate};
use nsq_queue::{HandoffTarget, HubLink};
use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};

use super::catalog_service::Reconciler;
use super::{CatalogService, FallbackHubs, NodeInfo, TopicRegistry};

/// The [`HubLink::hub`] of a link to a hub's unreplicated store. No shard has this number.
const UNREPLICATED_STORE: u32 = u32::MAX;

/// The hubs that this broker is connected to, and the ephemeral channels that they advertise.
///
/// A broker with a consumer prefetches from every hub, so its channel exists on each of them.
/// Hubs advertise those channels, and a sidecar keeps one as long as any hub advertises it.
/// Everything recorded for a link is removed when its [`HubRegistration`] is dropped.
#[derive(Debug)]
pub struct PeerSet {
    /// Each shard that has sent its catalog, by connection id.
    hub_ordinals: watch::Sender<BTreeMap<u64, u32>>,
    /// By connection id. It is accessed only under the catalog's lock.
    advertised_channels: Mutex<BTreeMap<u64, BTreeSet<CatalogKey>>>,
    next_connection_id: AtomicU64,
    /// Every registered link, by connection id.
    links: Mutex<BTreeMap<u64, LinkEntry>>,
    is_store_requested: watch::Sender<bool>,
    node: Arc<NodeInfo>,
    catalog: Arc<CatalogService>,
    topics: Arc<TopicRegistry>,
}

#[derive(Debug)]
struct LinkEntry {
    shard: u32,
    epoch: u64,
    /// Dropping it tells the link that it is superseded.
    _lifetime: oneshot::Sender<!>,
}

/// Completes, with an error, once a link must close because another one has taken its streams.
pub type SupersededSignal = oneshot::Receiver<!>;

/// The entry of one outgoing link in a [`PeerSet`].
#[derive(Debug)]
pub struct HubRegistration {
    link: HubLink,
    has_catalog: bool,
    peers: Arc<PeerSet>,
}

impl PeerSet {
    /// Creates a set with no link.
    pub fn new(
        node: Arc<NodeInfo>,
        catalog: Arc<CatalogService>,
        topics: Arc<TopicRegistry>,
    ) -> Self {
        Self {
            hub_ordinals: watch::Sender::default(),
            advertised_channels: Mutex::default(),
            next_connection_id: AtomicU64::new(1),
            links: Mutex::default(),
            is_store_requested: watch::Sender::default(),
            node,
            catalog,
            topics,
        }
    }

    /// Registers a new link to the leader of `shard` in `epoch`, and supersedes the links to earlier
    /// leaders. It counts as connected once it has a catalog. Fails if a later leader has a link.
    pub fn register_shard(
        self: &Arc<Self>,
        shard: u32,
        epoch: u64,
    ) -> io::Result<(HubRegistration, SupersededSignal)> {
        let mut links = self.links.lock();
        if let Some(later) = links.values().find(|link| link.shard == shard && link.epoch > epoch) {
            return Err(io::Error::other(format!(
                "it leads shard {shard} in epoch {epoch}, and another hub in epoch {}",
                later.epoch
            )));
        }
        links.retain(|_, link| link.shard != shard || link.epoch == epoch);
        let connection_id = self.next_connection_id.fetch_add(1, Ordering::Relaxed);
        let (_lifetime, superseded_signal) = oneshot::channel();
        links.insert(connection_id, LinkEntry { shard, epoch, _lifetime });
        let link = HubLink { hub: shard, connection_id };
        Ok((HubRegistration { link, has_catalog: false, peers: self.clone() }, superseded_signal))
    }

    /// Registers a link to a hub's unreplicated store. It receives every handoff from its first
    /// catalog until it is dropped.
    pub fn register_unreplicated_store(
        self: &Arc<Self>,
    ) -> io::Result<(HubRegistration, SupersededSignal)> {
        // The store's acknowledgement is no commit, so it must not complete a publish.
        self.topics.list().iter().for_each(|topic| topic.fail_handoff_waiters());
        self.register_shard(UNREPLICATED_STORE, 0)
    }

    /// Makes the dialer open a link to an unreplicated store. The broker must be shutting down.
    pub fn request_unreplicated_store(&self) {
        self.is_store_requested.send_if_modified(|value| !std::mem::replace(value, true));
    }

    /// Returns a receiver of whether [`Self::request_unreplicated_store`] has been called.
    pub fn watch_store_request(&self) -> watch::Receiver<bool> {
        self.is_store_requested.subscribe()
    }

    /// The number of connected hub links.
    pub fn hub_link_count(&self) -> usize {
        self.hub_ordinals.borrow().len()
    }

    /// Returns a receiver of the ordinal of each connected hub, by connection id.
    pub fn watch_hub_links(&self) -> watch::Receiver<BTreeMap<u64, u32>> {
        self.hub_ordinals.subscribe()
    }

    /// Returns the connected hubs other than this broker, or `None` if there is none.
    pub fn find_fallback_hubs(&self) -> Option<FallbackHubs> {
        let links = self.hub_ordinals.borrow();
        let ordinals = links.values().copied().filter(|hub| Some(*hub) != self.node.ordinal());
        Some(FallbackHubs { lowest: ordinals.clone().min()?, highest: ordinals.max()? })
    }

    /// Removes an ephemeral channel if it has no consumer here and no hub advertises it.
    pub(super) fn release_channel(&self, key: &CatalogKey) {
        self.catalog.edit(|reconciler| self.remove_channel_if_unused(reconciler, key));
    }

    /// Replaces the channels that a link advertises: creates the new and releases the previous.
    fn set_advertised_channels(
        &self,
        reconciler: &mut Reconciler,
        connection_id: u64,
        channels: BTreeSet<CatalogKey>,
    ) {
        for key in channels.iter().filter(|key| key.is_valid() && key.is_ephemeral()) {
            reconciler.catalog_mut().create(key, self.node.clock().now().wall);
        }
        let previous = if channels.is_empty() {
            self.advertised_channels.lock().remove(&connection_id)
        } else {
            self.advertised_channels.lock().insert(connection_id, channels)
        };
        previous.iter().flatten().for_each(|key| self.remove_channel_if_unused(reconciler, key));
    }

    fn remove_channel_if_unused(&self, reconciler: &mut Reconciler, key: &CatalogKey) {
        // Except on a sidecar, a non-ephemeral channel of an ephemeral topic stays until deleted.
        let is_removable =
            key.has_ephemeral_channel_name() || (key.is_ephemeral() && self.node.is_sidecar());
        let count_consumers = || {
            let channel = key.channel.as_deref()?;
            self.topics.get(&key.topic)?.with_topic(|topic, _| topic.consumer_count(channel))
        };
        if is_removable
            && !self.advertised_channels.lock().values().any(|keys| keys.contains(key))
            && count_consumers().unwrap_or(0) == 0
        {
            reconciler.catalog_mut().remove_channel(key);
        }
    }
}

impl HubRegistration {
    /// Identifies the link to the topics.
    pub fn link(&self) -> HubLink {
        self.link
    }

    /// Whether the link is to a hub's unreplicated store, and not to a shard.
    pub fn is_unreplicated_store(&self) -> bool {
        self.link.hub == UNREPLICATED_STORE
    }

    /// Whether [`Self::apply_catalog_update`] has been called.
    pub fn has_catalog(&self) -> bool {
        self.has_catalog
    }

    /// Applies the hub's catalog `update` and, if they have changed, its `ephemeral_channels`.
    /// Both take effect in one edit, so a sidecar never fans out to only some channels.
    pub fn apply_catalog_update(
        &mut self,
        update: CatalogUpdate,
        ephemeral_channels: Option<BTreeSet<CatalogKey>>,
    ) {
        let (HubLink { hub, connection_id }, peers) = (self.link, &self.peers);
        peers.catalog.edit(|reconciler| {
            reconciler.merge_from_hub(update);
            if hub == UNREPLICATED_STORE {
                reconciler.set_target_override(Some(HandoffTarget::Only(hub)));
            }
            if let Some(channels) = ephemeral_channels {
                peers.set_advertised_channels(reconciler, connection_id, channels);
            }
        });
        if !std::mem::replace(&mut self.has_catalog, true) && hub != UNREPLICATED_STORE {
            peers.hub_ordinals.send_modify(|links| _ = links.insert(connection_id, hub));
        }
    }
}

impl Drop for HubRegistration {
    fn drop(&mut self) {
        let (HubLink { hub, connection_id }, peers) = (self.link, &self.peers);
        let mut links = peers.links.lock();
        // A stream never returns to an older connection, so those must reconnect.
        if links.remove(&connection_id).is_some() {
            links.retain(|id, entry| entry.shard != hub || *id > connection_id);
        }
        drop(links);
        if self.has_catalog {
            peers.hub_ordinals.send_modify(|links| _ = links.remove(&connection_id));
            peers.catalog.edit(|reconciler| {
                peers.set_advertised_channels(reconciler, connection_id, BTreeSet::new());
                if hub == UNREPLICATED_STORE {
                    reconciler.set_target_override(None);
                }
            });
        }
    }
}
