//! Builds the allowlist of client addresses from the pods in member namespaces.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use kube::runtime::watcher;
use kube::{Api, Client};
use nsq_api::cache::Cache;
use nsq_api::config_map::Membership;
use nsq_auth::{Allowlist, AllowlistDelta};
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use crate::pod_addresses::PodAddresses;

/// Excludes finished pods, whose address may have been reassigned, and host-network pods, whose
/// address is shared with other namespaces' pods and with external traffic.
const POD_FIELD_SELECTOR: &str =
    "status.phase!=Succeeded,status.phase!=Failed,spec.hostNetwork=false";

/// Bounds how long a watch whose connection is dead keeps an address listed, with a margin of 5 s
/// that the client adds.
const WATCH_TIMEOUT_SECONDS: u32 = 15;

/// Bounds memory use: pods are large, and each page is buffered completely.
const PODS_PER_PAGE: u32 = 100;
/// Namespaces are listed sequentially to bound memory use. After this timeout, the next one starts.
const INITIAL_LIST_TIMEOUT: Duration = Duration::from_millis(250);
/// Each snapshot sends a frame to every broker, so changes within this interval are batched.
const MIN_SNAPSHOT_INTERVAL: Duration = Duration::from_millis(200);

/// An immutable version of the allowlist, shared by all links. The default is version 0, which
/// stands for an allowlist that is not known yet.
#[derive(Default)]
pub struct AllowlistSnapshot {
    version: u64,
    allowlist: Allowlist,
    /// Precomputed, because nearly all links have the previous version.
    deltas_from_previous: Vec<AllowlistDelta>,
}

impl AllowlistSnapshot {
    fn create_next(&self, allowlist: Allowlist) -> Self {
        let deltas_from_previous = allowlist.compute_deltas(&self.allowlist).collect();
        Self { version: self.version + 1, allowlist, deltas_from_previous }
    }

    /// Returns the deltas for a broker that has `old`. For an unchanged allowlist that is one empty
    /// delta, which renews it, and for version 0 it is none.
    pub fn compute_deltas<'a>(
        &'a self,
        old: &'a Self,
    ) -> Box<dyn Iterator<Item = AllowlistDelta> + Send + 'a> {
        match self.version - old.version {
            0 => Box::new(
                (self.version > 0).then(|| self.allowlist.create_empty_delta()).into_iter(),
            ),
            1 => Box::new(self.deltas_from_previous.iter().cloned()),
            _ => Box::new(self.allowlist.compute_deltas(&old.allowlist)),
        }
    }
}

/// Watches the pods in member namespaces, and publishes a snapshot whenever the allowlist changes.
/// Addresses are reused, so it lists none from a watch that may be stale.
pub async fn run_allowlist_loop(
    client: &Client,
    mut membership: watch::Receiver<Membership>,
    mut is_api_reachable: watch::Receiver<bool>,
    snapshots: watch::Sender<Arc<AllowlistSnapshot>>,
) -> ! {
    let changed = Arc::new(Notify::new());
    let mut caches = BTreeMap::<String, Cache<PodAddresses>>::new();
    loop {
        tokio::select! {
            Ok(()) = membership.changed() => {}
            Ok(()) = is_api_reachable.changed() => {}
            () = changed.notified() => {}
        }
        let Membership { is_open, namespaces, terminating_namespaces } =
            membership.borrow_and_update().clone();
        if namespaces.is_empty() && terminating_namespaces.is_empty() {
            // The ConfigMap has not been read yet.
            continue;
        }
        let is_current = *is_api_reachable.borrow_and_update();
        caches.retain(|namespace, cache| {
            is_current && !cache.has_failed() && namespaces.contains(namespace)
        });
        for namespace in namespaces.iter().filter(|_| is_current) {
            if let Entry::Vacant(entry) = caches.entry(namespace.clone()) {
                let cache = watch_pods(client, namespace, changed.clone());
                timeout(INITIAL_LIST_TIMEOUT, entry.insert(cache).wait_until_synced()).await.ok();
            }
        }

        // Checked before reading the pods, so a list that completes in between is not treated as
        // empty.
        let is_complete = is_current && caches.values().all(Cache::is_synced);
        let pods: Vec<_> = caches.values().flat_map(|cache| cache.store().state()).collect();
        let allowlist = Allowlist {
            allows_all: is_open,
            namespaces: &namespaces | &terminating_namespaces,
            pods: pods.iter().flat_map(|pod| pod.iter_addresses()).collect(),
            is_complete,
        };
        let previous = snapshots.borrow().clone();
        if previous.allowlist != allowlist {
            snapshots.send_replace(Arc::new(previous.create_next(allowlist)));
        }
        sleep(MIN_SNAPSHOT_INTERVAL).await;
    }
}

fn watch_pods(client: &Client, namespace: &str, changed: Arc<Notify>) -> Cache<PodAddresses> {
    let config = watcher::Config::default()
        .fields(POD_FIELD_SELECTOR)
        .page_size(PODS_PER_PAGE)
        .timeout(WATCH_TIMEOUT_SECONDS);
    Cache::watch(Api::namespaced(client.clone(), namespace), config, move |_| changed.notify_one())
}

#[cfg(test)]
mod tests {
    use nsq_auth::AllowlistSet;

    use super::*;

    #[test]
    fn deltas_update_any_older_snapshot() {
        let mut snapshots = vec![AllowlistSnapshot::default()];
        assert_eq!(snapshots[0].compute_deltas(&snapshots[0]).count(), 0);
        for first in 0..3 {
            let identity = format!("shop/{first}").parse().unwrap();
            let pods =
                (first..first + 2).map(|host| ([10, 0, 0, host].into(), &identity)).collect();
            let allowlist = Allowlist { pods, is_complete: true, ..Allowlist::default() };
            snapshots.push(snapshots[usize::from(first)].create_next(allowlist));
        }
        for old in &snapshots {
            let mut copy = AllowlistSet::default();
            let deltas = old.compute_deltas(&snapshots[0]).chain(snapshots[3].compute_deltas(old));
            deltas.for_each(|delta| _ = copy.apply_delta(0, delta));
            let identities = [1, 2, 3].map(|host| copy.find_identity([10, 0, 0, host].into()));
            let expected = "shop/2".parse().ok();
            assert_eq!(identities, [None, expected.as_ref(), expected.as_ref()]);
        }
    }
}
