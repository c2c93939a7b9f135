//! Checks a client's rights against the catalog, for TCP and HTTP alike.

use std::sync::Arc;
use std::time::Duration;

use nsq_auth::{Action, ClientAction, Principal};
use nsq_catalog::{Catalog, CatalogKey};
use nsq_net::SocketAddrs;
use nsq_peer::check_rights;
use nsq_settings::is_default;
use tokio::time::timeout;

use super::Broker;
use crate::services::{AccessDenied, EntityLimitError};

/// How long another pod's request waits for the catalog of a broker that has just started.
const CATALOG_TIMEOUT: Duration = Duration::from_secs(10);

/// An identified client.
#[derive(Clone, Debug)]
pub(crate) struct Client {
    pub principal: Arc<Principal>,
    pub addresses: SocketAddrs,
}

impl Broker {
    /// Fails unless `client` may perform `action` on `topic`, and logs and counts a denial. Before
    /// it denies an anonymous client, it waits for that client's identity, which it then stores.
    pub(crate) async fn authorize_client(
        &self,
        client: &mut Client,
        topic: &str,
        action: ClientAction<'_>,
    ) -> Result<(), AccessDenied> {
        match self.check_client(client, topic, action) {
            Ok(()) => Ok(()),
            Err(_) => {
                Box::pin(self.wait_for_missing_inputs(client, topic, action)).await;
                self.recheck_client(client, topic, action)
            }
        }
    }

    /// Like [`Self::authorize_client`], but waits for nothing.
    pub(crate) fn recheck_client(
        &self,
        client: &Client,
        topic: &str,
        action: ClientAction<'_>,
    ) -> Result<(), AccessDenied> {
        self.check_client(client, topic, action)
            .inspect_err(|denial| self.access().record_denial(action.into(), denial))
    }

    /// Checks the limits and quotas that apply if `client` creates `key` by using it.
    pub(crate) fn admit_creation(
        &self,
        client: &Client,
        key: &CatalogKey,
    ) -> Result<(), EntityLimitError> {
        let namespace = client.principal.namespace();
        // Hubs charge what a sidecar creates to the sidecar's namespace.
        if let Some(pod) = &self.options().cluster.pod_identity
            && namespace != Some(&pod.namespace)
            && self.catalog.read(|catalog| {
                !catalog.contains(key) && !is_default(&catalog.quotas().get(&pod.namespace))
            })
        {
            return Err(EntityLimitError::ForeignSidecar(pod.namespace.clone()));
        }
        self.catalog.admit_creation(key, namespace)
    }

    /// Completes when a change of the catalog denies `client` the subscription to `channel`.
    pub(crate) async fn wait_for_revocation(
        &self,
        client: &Client,
        topic: &str,
        channel: &str,
    ) -> AccessDenied {
        let mut changes = self.catalog.watch_access_changes();
        loop {
            if let Err(denial) =
                self.recheck_client(client, topic, ClientAction::Subscribe { channel })
            {
                return denial;
            }
            changes.changed().await.expect("the catalog owns the sender");
        }
    }

    /// Waits until the catalog satisfies `predicate`.
    pub(crate) async fn wait_for_catalog(&self, predicate: fn(&Catalog) -> bool) {
        let mut changes = self.watch_changes();
        while !self.catalog.read(predicate) {
            changes.changed().await.expect("the broker owns the sender");
        }
    }

    async fn wait_for_missing_inputs(
        &self,
        client: &mut Client,
        topic: &str,
        action: ClientAction<'_>,
    ) {
        if self.node.is_clustered() {
            timeout(CATALOG_TIMEOUT, self.wait_for_catalog(Catalog::has_history)).await.ok();
        }
        if *client.principal == Principal::Anonymous
            && let Err(AccessDenied::Rights(_)) = self.check_client(client, topic, action)
            && let Some(principal) =
                self.access().allowlist().wait_for_identity(&client.addresses).await
        {
            client.principal = principal;
        }
    }

    fn check_client(
        &self,
        Client { principal, addresses }: &Client,
        topic: &str,
        action: ClientAction<'_>,
    ) -> Result<(), AccessDenied> {
        if **principal == Principal::Administrator {
            return Ok(());
        }
        // A sidecar serves its own pod without a catalog, since hubs check what it sends them.
        // A mesh proxy may connect from the pod's own address, so only loopback counts.
        let is_own_sidecar = self.node.is_in_client_pod() && addresses.is_local();
        self.catalog.read(|catalog| {
            if self.node.is_clustered() && !is_own_sidecar {
                if !catalog.has_history() {
                    return Err(AccessDenied::NoCatalog(Principal::clone(principal)));
                }
                if self.node.is_in_client_pod() && catalog.is_restricted(topic) {
                    let (address, topic) = (addresses.remote.ip(), topic.to_owned());
                    return Err(AccessDenied::ForeignSidecar { address, topic });
                }
            }
            Ok(check_rights(catalog, principal, Action::from(action), topic, action.channel())?)
        })
    }
}
