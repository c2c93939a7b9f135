//! The hubs' link addresses, as DNS and each link from discovery report them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use tokio::sync::watch;

type AddressesBySource = BTreeMap<u64, BTreeSet<SocketAddr>>;

/// The union of the addresses of all sources, so that a stale source cannot remove a hub. TLS
/// verifies the hub role at each address.
#[derive(Debug, Default)]
pub struct HubAddresses {
    sources: watch::Sender<AddressesBySource>,
    next_source_id: AtomicU64,
    /// The hub at each address to which a link is open.
    ordinals: Mutex<BTreeMap<SocketAddr, u32>>,
}

/// DNS, or one link from discovery. Dropping it removes its addresses.
pub struct AddressSource<'a> {
    sources: &'a watch::Sender<AddressesBySource>,
    id: u64,
}

impl HubAddresses {
    /// Adds a source, which has no addresses yet.
    pub fn add_source(&self) -> AddressSource<'_> {
        let id = self.next_source_id.fetch_add(1, Ordering::Relaxed);
        AddressSource { sources: &self.sources, id }
    }

    /// Returns the union of the sources' addresses.
    pub fn collect_addresses(&self) -> BTreeSet<SocketAddr> {
        self.sources.borrow().values().flatten().copied().collect()
    }

    /// Records that a link to `address` has reached the hub `ordinal`, or that it has ended.
    pub fn set_ordinal(&self, address: SocketAddr, ordinal: Option<u32>) {
        match ordinal {
            Some(ordinal) => self.ordinals.lock().insert(address, ordinal),
            None => self.ordinals.lock().remove(&address),
        };
    }

    /// Returns the addresses that are not known to belong to a hub other than `ordinal`.
    pub fn collect_candidates(&self, ordinal: u32) -> BTreeSet<SocketAddr> {
        let (mut addresses, ordinals) = (self.collect_addresses(), self.ordinals.lock());
        addresses.retain(|address| ordinals.get(address).is_none_or(|hub| *hub == ordinal));
        addresses
    }

    /// The number of addresses to which a link is open.
    pub fn linked_count(&self) -> usize {
        self.ordinals.lock().len()
    }

    /// Returns a receiver that is notified whenever a source is updated or removed.
    pub fn subscribe(&self) -> watch::Receiver<AddressesBySource> {
        self.sources.subscribe()
    }
}

impl AddressSource<'_> {
    /// Replaces this source's addresses.
    pub fn set_addresses(&self, addresses: BTreeSet<SocketAddr>) {
        self.sources.send_modify(|sources| _ = sources.insert(self.id, addresses));
    }
}

impl Drop for AddressSource<'_> {
    fn drop(&mut self) {
        self.sources.send_modify(|sources| _ = sources.remove(&self.id));
    }
}
