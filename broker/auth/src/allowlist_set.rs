//! Combines the allowlists of all connected discovery pods.

use std::collections::BTreeMap;
use std::net::IpAddr;

use crate::allowlist::AllowlistCopy;
use crate::{AllowlistDelta, PodIdentity};

/// The union of the allowlists on a broker's open links. Pod addresses are reused, so no address
/// outlives the link that listed it.
#[derive(Debug, Default)]
pub struct AllowlistSet {
    /// The list of each discovery link, by source id.
    live_lists: BTreeMap<u64, AllowlistCopy>,
    /// The access mode of the last list that was removed. It grants no identity.
    was_open: bool,
}

impl AllowlistSet {
    /// Whether the cluster accepts clients from any address.
    pub fn allows_all(&self) -> bool {
        self.iter_preferred_lists().any(|list| list.allows_all)
            || (self.live_lists.is_empty() && self.was_open)
    }

    /// Whether any list contains `address`.
    pub fn contains(&self, address: IpAddr) -> bool {
        self.live_lists.values().any(|list| list.identities.contains_key(&address))
    }

    /// Returns the identity of the pod at `address`, unless the lists have none or disagree.
    pub fn find_identity(&self, address: IpAddr) -> Option<&PodIdentity> {
        let mut identities =
            self.live_lists.values().filter_map(|list| list.identities.get(&address));
        let first = identities.next()?;
        first.as_deref().filter(|_| identities.all(|other| other == first))
    }

    /// Whether any list is complete, so that an unlisted address is known not to be a member's.
    pub fn is_complete(&self) -> bool {
        self.live_lists.values().any(|list| list.is_complete)
    }

    /// Whether the lists exclude `namespace`. It is `false` without a list, because a new pod must
    /// be able to hand off while discovery is down.
    pub fn excludes_namespace(&self, namespace: &str) -> bool {
        let is_excluded_by =
            |list: &AllowlistCopy| !list.allows_all && !list.namespaces.contains(namespace);
        !self.live_lists.is_empty() && self.iter_preferred_lists().all(is_excluded_by)
    }

    /// Applies `delta` to the list of `source_id`, and returns whether that changed anything.
    pub fn apply_delta(&mut self, source_id: u64, delta: AllowlistDelta) -> bool {
        let is_new = !self.live_lists.contains_key(&source_id);
        self.live_lists.entry(source_id).or_default().apply_delta(delta) || is_new
    }

    /// Removes the list of `source_id`.
    pub fn remove_source(&mut self, source_id: u64) {
        if let Some(list) = self.live_lists.remove(&source_id) {
            self.was_open = list.allows_all;
        }
    }

    /// Iterates over the complete lists, or over all if none is complete. An incomplete one may be
    /// from a discovery pod that has lost the Kubernetes API.
    fn iter_preferred_lists(&self) -> impl Iterator<Item = &AllowlistCopy> {
        let is_complete = self.is_complete();
        self.live_lists.values().filter(move |list| list.is_complete == is_complete)
    }
}
