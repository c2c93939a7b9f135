//! Identifies clients by the pod addresses that discovery reports, and rejects all others.

#[cfg(test)]
mod tests;

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use nsq_auth::{AllowlistDelta, AllowlistSet, PodIdentity, Principal};
use nsq_net::SocketAddrs;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use crate::config::Role;

/// How long a new connection waits for its address to be listed, since a pod can connect before its
/// kubelet has reported the address. A client that times out sooner, such as nsqjs, retries.
const LISTING_TIMEOUT: Duration = Duration::from_secs(10);

/// Decides which client addresses and sidecar namespaces may connect.
#[derive(Debug)]
pub struct IpAllowlist {
    /// `None` outside a cluster, where every address is allowed.
    role: Option<Role>,
    /// The principal of clients in the broker's own pod, or on a lone broker's loopback.
    own_principal: Arc<Principal>,
    anonymous_principal: Arc<Principal>,
    lists: watch::Sender<AllowlistSet>,
    next_source_id: AtomicU64,
    rejection_count: AtomicU64,
}

/// Why a client or a sidecar was rejected.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum AddressDenied {
    #[error(
        "{0} is not the address of a pod in a member namespace; \
         see spec.members and spec.access of the NsqCluster"
    )]
    Unlisted(IpAddr),
    #[error("cannot check {0}: a current allowlist has not been received from discovery")]
    Unknown(IpAddr),
    #[error("the address {0} has been reassigned to another pod")]
    Reassigned(IpAddr),
    #[error(
        "a proxy in the broker's pod, such as a service mesh's, hides the client's address; \
         see spec.access of the NsqCluster"
    )]
    Proxied,
    #[error("the namespace {0} is not in spec.members of the NsqCluster")]
    FormerMember(String),
}

/// The allowlist of one discovery link, which is removed on drop.
pub struct AllowlistSource<'a> {
    allowlist: &'a IpAllowlist,
    source_id: u64,
}

impl IpAllowlist {
    /// Creates an empty allowlist. `pod_identity` is that of a sidecar's own pod.
    pub fn new(role: Option<Role>, pod_identity: Option<PodIdentity>) -> Self {
        Self {
            role,
            own_principal: Arc::new(match role {
                Some(Role::Sidecar) => pod_identity.map_or(Principal::Anonymous, Principal::from),
                Some(Role::Hub) | None => Principal::Administrator,
            }),
            anonymous_principal: Arc::new(Principal::Anonymous),
            lists: watch::Sender::default(),
            next_source_id: AtomicU64::new(0),
            rejection_count: AtomicU64::new(0),
        }
    }

    /// Checks a new connection and returns its principal. It waits up to [`LISTING_TIMEOUT`] for its
    /// address to be listed.
    pub async fn check_address(
        &self,
        addresses: &SocketAddrs,
    ) -> Result<Arc<Principal>, AddressDenied> {
        if self.is_exempt(addresses) {
            return Ok(self.get_default_principal(addresses));
        }
        let mut lists = self.lists.subscribe();
        let is_allowed = |lists: &AllowlistSet| evaluate_address(lists, addresses).is_ok();
        timeout(LISTING_TIMEOUT, lists.wait_for(is_allowed)).await.ok();
        let lists = lists.borrow();
        self.count_rejection(evaluate_address(&lists, addresses))?;
        Ok(find_principal(&lists, addresses).map_or(self.anonymous_principal.clone(), Arc::new))
    }

    /// Returns the principal of a client that is not identified by its address.
    pub fn get_default_principal(&self, addresses: &SocketAddrs) -> Arc<Principal> {
        Arc::clone(if self.is_own_pod(addresses) {
            &self.own_principal
        } else {
            &self.anonymous_principal
        })
    }

    /// Waits up to [`LISTING_TIMEOUT`] for the identity of a client that connected without one, as
    /// a new pod does under `access: Open`.
    pub async fn wait_for_identity(&self, addresses: &SocketAddrs) -> Option<Arc<Principal>> {
        if self.is_exempt(addresses) || is_proxied(addresses) {
            return None;
        }
        let mut lists = self.lists.subscribe();
        let is_identified = |lists: &AllowlistSet| find_principal(lists, addresses).is_some();
        timeout(LISTING_TIMEOUT, lists.wait_for(is_identified)).await.ok();
        find_principal(&lists.borrow(), addresses).map(Arc::new)
    }

    /// Returns the identity of the pod at `address`, if discovery lists one now.
    pub fn find_identity(&self, address: IpAddr) -> Option<PodIdentity> {
        self.lists.borrow().find_identity(address).cloned()
    }

    /// Checks an established connection of `principal`. It fails only if a complete list excludes
    /// the address, or lists it for another identity.
    pub fn recheck_address(
        &self,
        addresses: &SocketAddrs,
        principal: &Principal,
    ) -> Result<(), AddressDenied> {
        let lists = self.lists.borrow();
        if self.is_exempt(addresses) || !lists.is_complete() {
            return Ok(());
        }
        self.count_rejection(evaluate_address(&lists, addresses))?;
        // Under `access: Open` too, an identity ends when its pod is no longer a member's.
        if *principal != Principal::Anonymous && !lists.contains(addresses.remote.ip()) {
            return self.count_rejection(Err(AddressDenied::Unlisted(addresses.remote.ip())));
        }
        if *principal != Principal::Anonymous
            && find_principal(&lists, addresses).is_some_and(|current| current != *principal)
        {
            return self.count_rejection(Err(AddressDenied::Reassigned(addresses.remote.ip())));
        }
        Ok(())
    }

    /// Completes when [`Self::recheck_address`] fails.
    pub async fn wait_for_exclusion(
        &self,
        addresses: &SocketAddrs,
        principal: &Principal,
    ) -> AddressDenied {
        let mut lists = self.lists.subscribe();
        loop {
            if let Err(denial) = self.recheck_address(addresses, principal) {
                return denial;
            }
            lists.changed().await.expect("the allowlist owns the sender");
        }
    }

    /// Runs a sidecar's `link` until it ends or `namespace` stops being a member, which can happen
    /// before its certificate expires. The link is a separate task, so the check adds no cost per
    /// frame.
    pub async fn run_while_member(
        &self,
        namespace: &str,
        link: impl Future<Output = ()> + Send + 'static,
    ) -> Result<(), AddressDenied> {
        let mut lists = self.lists.subscribe();
        if timeout(LISTING_TIMEOUT, lists.wait_for(|lists| !lists.excludes_namespace(namespace)))
            .await
            .is_ok()
        {
            tokio::select! {
                _ = AbortOnDropHandle::new(tokio::spawn(link)) => return Ok(()),
                _ = lists.wait_for(|lists| lists.excludes_namespace(namespace)) => {}
            }
        }
        self.count_rejection(Err(AddressDenied::FormerMember(namespace.to_owned())))
    }

    /// Registers a discovery link as a source of allowlist updates.
    pub fn add_source(&self) -> AllowlistSource<'_> {
        AllowlistSource {
            allowlist: self,
            source_id: self.next_source_id.fetch_add(1, Ordering::Relaxed),
        }
    }

    /// The number of rejections so far.
    pub fn rejection_count(&self) -> u64 {
        self.rejection_count.load(Ordering::Relaxed)
    }

    /// Whether the client is in the broker's own pod, or on a lone broker's loopback. Lookup directs
    /// a consumer to its own sidecar by the pod's address.
    fn is_own_pod(&self, addresses: &SocketAddrs) -> bool {
        addresses.is_local()
            || (self.role == Some(Role::Sidecar) && addresses.remote.ip() == addresses.local.ip())
    }

    /// Whether no allowlist applies to the client.
    pub fn is_exempt(&self, addresses: &SocketAddrs) -> bool {
        self.role.is_none() || self.is_own_pod(addresses)
    }

    /// Counts `result` if it is a rejection.
    fn count_rejection(&self, result: Result<(), AddressDenied>) -> Result<(), AddressDenied> {
        result.inspect_err(|_| _ = self.rejection_count.fetch_add(1, Ordering::Relaxed))
    }
}

/// Whether the remote address is that of a proxy in the broker's pod, which hides the client's.
fn is_proxied(SocketAddrs { local, remote }: &SocketAddrs) -> bool {
    remote.ip() == local.ip() || (remote.ip().is_loopback() && !local.ip().is_loopback())
}

fn find_principal(lists: &AllowlistSet, addresses: &SocketAddrs) -> Option<Principal> {
    let identity = lists.find_identity(addresses.remote.ip()).filter(|_| !is_proxied(addresses))?;
    Some(identity.clone().into())
}

/// Decides whether `lists` allow a connection.
fn evaluate_address(lists: &AllowlistSet, addresses: &SocketAddrs) -> Result<(), AddressDenied> {
    let address = addresses.remote.ip();
    if lists.allows_all() {
        Ok(())
    } else if is_proxied(addresses) {
        Err(AddressDenied::Proxied)
    } else if lists.contains(address) {
        Ok(())
    } else if lists.is_complete() {
        Err(AddressDenied::Unlisted(address))
    } else {
        Err(AddressDenied::Unknown(address))
    }
}

impl AllowlistSource<'_> {
    /// Applies an update from discovery.
    pub fn apply_delta(&self, delta: AllowlistDelta) {
        self.allowlist.lists.send_if_modified(|lists| lists.apply_delta(self.source_id, delta));
    }
}

impl Drop for AllowlistSource<'_> {
    fn drop(&mut self) {
        self.allowlist.lists.send_modify(|lists| lists.remove_source(self.source_id));
    }
}
