//! Watches the objects that make up each namespace's [`ResourcePolicy`].

use k8s_openapi::api::core::v1::{LimitRange, ResourceQuota};
use kube::Client;
use nsq_api::cache::Cache;

use super::{ContainerScope, ResourcePolicy};

/// The ResourceQuotas and LimitRanges of all namespaces.
pub struct ResourcePolicyCache {
    quotas: Cache<ResourceQuota>,
    limit_ranges: Cache<LimitRange>,
}

impl ResourcePolicyCache {
    /// Starts the watches. `on_change` gets the affected namespace, or `None` after a relist.
    pub fn watch(
        client: &Client,
        on_change: impl Fn(Option<&str>) + Clone + Send + 'static,
    ) -> Self {
        let on_quota_change = on_change.clone();
        Self {
            quotas: Cache::watch_all(client, move |quota: Option<&ResourceQuota>| {
                on_quota_change(quota.and_then(|quota| quota.metadata.namespace.as_deref()));
            }),
            limit_ranges: Cache::watch_all(client, move |range: Option<&LimitRange>| {
                on_change(range.and_then(|range| range.metadata.namespace.as_deref()));
            }),
        }
    }

    /// Whether both initial lists have completed.
    pub fn is_synced(&self) -> bool {
        self.quotas.is_synced() && self.limit_ranges.is_synced()
    }

    /// Waits until both initial lists have completed.
    pub async fn wait_until_synced(&self) {
        self.quotas.wait_until_synced().await;
        self.limit_ranges.wait_until_synced().await;
    }

    /// Returns the policy for a container in `namespace`.
    pub fn get_policy(&self, namespace: &str, scope: ContainerScope) -> ResourcePolicy {
        let quotas = self.quotas.list_namespace(namespace);
        let ranges = self.limit_ranges.list_namespace(namespace);
        ResourcePolicy::new(
            quotas.iter().map(|quota| &**quota),
            ranges.iter().map(|range| &**range),
            scope,
        )
    }
}
