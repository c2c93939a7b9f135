//! Fits the default CPU and memory of our containers to a namespace's ResourceQuotas and
//! LimitRanges, which would otherwise reject their pods. Configured values are never changed.

mod bounds;
mod cache;

use k8s_openapi::api::core::v1::{LimitRange, ResourceQuota};
use nsq_api::{NsqCluster, Quantity, Resources};

use self::bounds::{Bounds, ResourceKind};
pub use self::cache::ResourcePolicyCache;

/// Discovery's CPU limit, if it must have one. A hub gets one core per thread.
const DISCOVERY_CPU_LIMIT: &str = "500m";

/// What one namespace requires of a container's resources.
#[derive(Default)]
pub struct ResourcePolicy {
    cpu: Bounds,
    memory: Bounds,
}

/// Whether a LimitRange's bounds for a whole pod are also those of the container.
#[derive(Clone, Copy, PartialEq)]
pub enum ContainerScope {
    OnlyContainer,
    Sidecar,
}

impl ResourcePolicy {
    /// Combines the objects of one namespace. A quota counts whatever its scopes are.
    pub fn new<'a>(
        quotas: impl IntoIterator<Item = &'a ResourceQuota>,
        limit_ranges: impl IntoIterator<Item = &'a LimitRange>,
        scope: ContainerScope,
    ) -> Self {
        let mut policy = Self::default();
        // Every default has requests and a memory limit, so no other quota needs anything.
        let mut quotas = quotas.into_iter().filter_map(|quota| quota.spec.as_ref()?.hard.as_ref());
        if quotas.any(|hard| hard.contains_key("limits.cpu")) {
            policy.cpu.require_limit();
        }
        let specs = limit_ranges.into_iter().filter_map(|range| range.spec.as_ref());
        for item in specs.flat_map(|spec| &spec.limits) {
            if item.type_ == "Container"
                || item.type_ == "Pod" && scope == ContainerScope::OnlyContainer
            {
                policy.cpu.add_limit_range(ResourceKind::Cpu, item);
                policy.memory.add_limit_range(ResourceKind::Memory, item);
            }
        }
        policy
    }

    /// Returns `configured`, with its unset values from `defaults` and within the policy.
    /// `cpu_limit` is the default if the policy requires a CPU limit and suggests none.
    pub fn resolve_resources(
        &self,
        configured: &Resources,
        defaults: &Resources,
        cpu_limit: &Quantity,
    ) -> Resources {
        let mut defaults = defaults.clone();
        defaults.limits.cpu =
            defaults.limits.cpu.or_else(|| self.cpu.select_limit(ResourceKind::Cpu, cpu_limit));
        let mut resolved = configured.with_defaults(&defaults);
        self.cpu.fit_defaults(ResourceKind::Cpu, configured, &mut resolved);
        self.memory.fit_defaults(ResourceKind::Memory, configured, &mut resolved);
        resolved
    }

    /// Returns a copy of `cluster` whose hubs and discovery have their effective resources.
    pub fn resolve_cluster(&self, cluster: &NsqCluster) -> NsqCluster {
        let mut cluster = cluster.clone();
        let (hubs, discovery) = (&mut cluster.spec.hubs, &mut cluster.spec.discovery);
        let core_count = hubs.threads.map_or(1, i32::unsigned_abs);
        let hub_limit = ResourceKind::Cpu.format(u64::from(core_count) * 1000);
        for (resources, defaults, cpu_limit) in [
            (&mut hubs.pod.resources, Resources::create_hub_defaults(), hub_limit),
            (
                &mut discovery.pod.resources,
                Resources::create_discovery_defaults(),
                Quantity::from_static(DISCOVERY_CPU_LIMIT),
            ),
        ] {
            *resources = self.resolve_resources(resources, &defaults, &cpu_limit);
        }
        cluster
    }
}

#[cfg(test)]
pub mod tests;
