//! Container resource requests and limits.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Quantity;
use crate::quantity::FractionalQuantity;
use crate::validation::require_request_within_limit;

/// The CPU and memory requests and limits of a container.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [
    require_request_within_limit("memory")
]))]
pub struct Resources {
    /// The resources that the scheduler reserves for the container.
    #[serde(default)]
    pub requests: ResourceList,
    /// The maximum resources that the container may use.
    #[serde(default)]
    pub limits: ResourceList,
}

/// A CPU quantity and a memory quantity.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct ResourceList {
    /// CPU in cores, such as 250m or 0.5.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<FractionalQuantity>")]
    pub cpu: Option<Quantity>,
    /// Memory in bytes, such as 64Mi.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<Quantity>,
}

impl Resources {
    /// Creates the default resources of a hub.
    pub fn create_hub_defaults() -> Self {
        Self::from_static("100m", "64Mi", "512Mi")
    }

    /// Creates the default resources of a discovery pod.
    pub fn create_discovery_defaults() -> Self {
        Self::from_static("50m", "48Mi", "256Mi")
    }

    /// Creates the default resources of a sidecar.
    pub fn create_sidecar_defaults() -> Self {
        Self::from_static("10m", "16Mi", "128Mi")
    }

    /// Returns the memory limit in bytes, after [`Self::with_defaults`].
    pub fn resolve_memory_limit(&self, defaults: &Self) -> u64 {
        self.with_defaults(defaults).limits.memory.map_or(u64::MAX, |limit| limit.to_bytes())
    }

    /// Fills unset values from `defaults`. A default that would put a request above its limit is
    /// replaced by the configured value.
    pub fn with_defaults(&self, defaults: &Self) -> Self {
        let merge = |select: fn(&ResourceList) -> &Option<Quantity>| {
            let request = select(&self.requests).as_ref().or(select(&defaults.requests).as_ref());
            let limit = select(&self.limits).as_ref().or(select(&defaults.limits).as_ref());
            match request.zip(limit).filter(|(request, limit)| request.to_f64() > limit.to_f64()) {
                Some(_) if select(&self.limits).is_none() => (request.cloned(), request.cloned()),
                Some(_) if select(&self.requests).is_none() => (limit.cloned(), limit.cloned()),
                _ => (request.cloned(), limit.cloned()),
            }
        };
        let (cpu, memory) = (merge(|list| &list.cpu), merge(|list| &list.memory));
        Self {
            requests: ResourceList { cpu: cpu.0, memory: memory.0 },
            limits: ResourceList { cpu: cpu.1, memory: memory.1 },
        }
    }

    /// Creates CPU and memory requests and a memory limit. There is no CPU limit, because
    /// throttling a broker only adds latency.
    pub fn from_static(
        cpu: &'static str,
        memory: &'static str,
        memory_limit: &'static str,
    ) -> Self {
        let to_quantity = |text| Some(Quantity::from_static(text));
        Self {
            requests: ResourceList { cpu: to_quantity(cpu), memory: to_quantity(memory) },
            limits: ResourceList { cpu: None, memory: to_quantity(memory_limit) },
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn apply_defaults(configured: Value) -> Value {
        let configured: Resources = serde_json::from_value(configured).unwrap();
        json!(configured.with_defaults(&Resources::from_static("10m", "16Mi", "128Mi")))
    }

    #[test]
    fn defaults_are_adjusted_to_configured_values() {
        assert_eq!(
            apply_defaults(json!({"requests": {"memory": "1Gi"}})),
            json!({"requests": {"cpu": "10m", "memory": "1Gi"}, "limits": {"memory": "1Gi"}})
        );
        assert_eq!(
            apply_defaults(json!({"limits": {"cpu": 1, "memory": "8Mi"}})),
            json!({"requests": {"cpu": "10m", "memory": "8Mi"}, "limits": {"cpu": "1", "memory": "8Mi"}})
        );
    }
}
