//! The addresses and namespaces that may connect, and the identity at each address. Discovery
//! maintains the list, and replicates it to each broker with deltas.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use nsq_settings::is_default;

use crate::PodIdentity;

/// Discovery sends each broker a delta at least this often. An empty one confirms that its copy is
/// current.
pub const ALLOWLIST_DELTA_INTERVAL: Duration = Duration::from_secs(5);

/// Bounds the size of a delta, and so a link's buffers. Discovery may have a thousand links.
const MAX_ADDRESSES_PER_DELTA: usize = 128;

/// The members of a cluster, as one discovery pod knows them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Allowlist {
    /// The cluster has `access: Open`.
    pub allows_all: bool,
    /// The namespaces whose sidecars may connect to hubs.
    pub namespaces: BTreeSet<String>,
    /// The pods in member namespaces.
    pub pods: PodAddressMap,
    /// Whether all members' addresses were read and sent.
    pub is_complete: bool,
}

/// Pod addresses, grouped by identity. Each address is in one group, and no group is empty. A
/// discovery of release 0.1.0 sends no identities.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodAddressMap(BTreeMap<Option<PodIdentity>, BTreeSet<IpAddr>>);

/// An incremental update of an [`Allowlist`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default)]
pub struct AllowlistDelta {
    #[serde(skip_serializing_if = "is_default")]
    #[serde(rename = "everyone")]
    allows_all: bool,
    /// The full set of namespaces, if it has changed.
    #[serde(skip_serializing_if = "is_default")]
    namespaces: Option<BTreeSet<String>>,
    /// The group of `added` and `removed`. Release 0.1.0 ignores it.
    #[serde(skip_serializing_if = "is_default")]
    identity: Option<PodIdentity>,
    #[serde(skip_serializing_if = "is_default")]
    added: Vec<IpAddr>,
    #[serde(skip_serializing_if = "is_default")]
    removed: Vec<IpAddr>,
    #[serde(rename = "is_whole")]
    is_complete: bool,
}

impl PodAddressMap {
    /// Iterates over the addresses that are not in the same group of `other`, in bounded chunks.
    fn iter_difference<'a>(
        &'a self,
        other: &'a Self,
    ) -> impl Iterator<Item = (Option<PodIdentity>, Vec<IpAddr>)> + 'a {
        static EMPTY_GROUP: BTreeSet<IpAddr> = BTreeSet::new();
        self.0.iter().flat_map(|(identity, group)| {
            let mut addresses = group.difference(other.0.get(identity).unwrap_or(&EMPTY_GROUP));
            std::iter::from_fn(move || {
                let chunk =
                    Vec::from_iter(addresses.by_ref().take(MAX_ADDRESSES_PER_DELTA).copied());
                (!chunk.is_empty()).then(|| (identity.clone(), chunk))
            })
        })
    }
}

/// An address that pods of different identities claim has none, because one claim is stale.
impl<'a> FromIterator<(IpAddr, &'a PodIdentity)> for PodAddressMap {
    fn from_iter<I: IntoIterator<Item = (IpAddr, &'a PodIdentity)>>(pods: I) -> Self {
        let mut identities = BTreeMap::new();
        for (address, identity) in pods {
            identities.entry(address).or_insert(Some(identity)).take_if(|first| *first != identity);
        }
        let mut groups = BTreeMap::<_, BTreeSet<_>>::new();
        for (address, identity) in identities {
            groups.entry(identity).or_default().insert(address);
        }
        Self(groups.into_iter().map(|(identity, group)| (identity.cloned(), group)).collect())
    }
}

impl Allowlist {
    /// Returns the deltas that make `old` equal to `self`. There is always at least one. Removals
    /// come first, so an address that changes its identity never has both.
    pub fn compute_deltas<'a>(
        &'a self,
        old: &'a Self,
    ) -> impl Iterator<Item = AllowlistDelta> + 'a {
        let removals = old.pods.iter_difference(&self.pods).map(|(identity, removed)| {
            AllowlistDelta { identity, removed, ..self.create_empty_delta() }
        });
        let additions = self.pods.iter_difference(&old.pods).map(|(identity, added)| {
            AllowlistDelta { identity, added, ..self.create_empty_delta() }
        });
        let mut remaining = removals.chain(additions);
        let mut next = Some(AllowlistDelta {
            namespaces: (self.namespaces != old.namespaces).then(|| self.namespaces.clone()),
            ..remaining.next().unwrap_or_else(|| self.create_empty_delta())
        });
        std::iter::from_fn(move || {
            let mut delta = std::mem::replace(&mut next, remaining.next())?;
            delta.is_complete &= next.is_none();
            Some(delta)
        })
    }

    /// Returns a delta that leaves an equal list unchanged.
    pub fn create_empty_delta(&self) -> AllowlistDelta {
        AllowlistDelta {
            allows_all: self.allows_all,
            is_complete: self.is_complete,
            ..AllowlistDelta::default()
        }
    }
}

/// A broker's copy of an [`Allowlist`]. It is indexed by address, because each open connection is
/// checked after each change.
#[derive(Debug, Default)]
pub(crate) struct AllowlistCopy {
    pub allows_all: bool,
    pub namespaces: BTreeSet<String>,
    pub identities: BTreeMap<IpAddr, Option<Arc<PodIdentity>>>,
    pub is_complete: bool,
}

impl AllowlistCopy {
    /// Applies a delta from [`Allowlist::compute_deltas`], and returns whether it is not empty.
    pub fn apply_delta(&mut self, delta: AllowlistDelta) -> bool {
        let (allows_all, is_complete) = (self.allows_all, self.is_complete);
        let is_empty = delta == AllowlistDelta { allows_all, is_complete, ..Default::default() };
        (self.allows_all, self.is_complete) = (delta.allows_all, delta.is_complete);
        if let Some(namespaces) = delta.namespaces {
            self.namespaces = namespaces;
        }
        delta.removed.iter().for_each(|address| _ = self.identities.remove(address));
        let identity = delta.identity.map(Arc::new);
        self.identities.extend(delta.added.into_iter().map(|address| (address, identity.clone())));
        !is_empty
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The address fields of a delta in release 0.1.0.
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct ReleasedDelta {
        added: Vec<IpAddr>,
        removed: Vec<IpAddr>,
    }

    fn restore_list(copy: &AllowlistCopy) -> Allowlist {
        let mut pods = PodAddressMap::default();
        for (address, identity) in &copy.identities {
            pods.0.entry(identity.as_deref().cloned()).or_default().insert(*address);
        }
        let AllowlistCopy { allows_all, is_complete, .. } = *copy;
        Allowlist { allows_all, namespaces: copy.namespaces.clone(), pods, is_complete }
    }

    #[test]
    fn deltas_are_bounded_and_update_current_and_released_brokers() {
        let mut random = fastrand::Rng::with_seed(1);
        let identities = ["shop/a", "shop/b", "audit/a"].map(|text| text.parse().unwrap());
        let (mut old, mut copy) = (Allowlist::default(), AllowlistCopy::default());
        let mut released_copy = BTreeSet::new();
        for _ in 0..100 {
            let pods = Vec::from_iter((0..random.usize(..1000)).map(|_| {
                let address = IpAddr::from([10, 0, random.u8(..4), random.u8(..)]);
                (address, &identities[random.usize(..3)])
            }));
            let new = Allowlist {
                allows_all: random.bool(),
                is_complete: random.bool(),
                namespaces: [random.u8(..2).to_string()].into(),
                pods: pods.iter().copied().collect(),
            };
            for delta in new.compute_deltas(&old) {
                let frame = serde_json::to_vec(&delta).unwrap();
                assert!(frame.len() < 4096);
                copy.apply_delta(serde_json::from_slice(&frame).unwrap());
                assert!(!copy.is_complete || restore_list(&copy) == new);
                let ReleasedDelta { added, removed } = serde_json::from_slice(&frame).unwrap();
                released_copy.retain(|address| !removed.contains(address));
                released_copy.extend(added);
            }
            assert_eq!(restore_list(&copy), new);
            assert_eq!(released_copy, pods.iter().map(|(address, _)| *address).collect());
            assert_eq!(Vec::from_iter(new.compute_deltas(&new)), [new.create_empty_delta()]);
            old = new;
        }
    }

    #[test]
    fn address_of_two_identities_has_none() {
        let (address, [first, second]) =
            (IpAddr::from([10, 0, 0, 1]), ["a/a", "b/b"].map(|text| text.parse().unwrap()));
        let find_group = |identities: &[&PodIdentity]| {
            let pods =
                PodAddressMap::from_iter(identities.iter().map(|identity| (address, *identity)));
            pods.0.into_keys().next()
        };
        assert_eq!(find_group(&[&first, &first]), Some(Some(first.clone())));
        assert_eq!(find_group(&[&first, &second, &first]), Some(None));
    }
}
