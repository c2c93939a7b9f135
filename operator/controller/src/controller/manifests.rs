//! Builds the manifests of a cluster's Kubernetes objects from its spec.

mod workloads;

use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::{Service, ServiceAccount};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::rbac::v1::{Role, RoleBinding};
use kube::Resource;
use nsq_api::config_map_parts::list_part_names;
use nsq_api::names::{
    BROKER_PORTS, ClusterId, Component, GATEWAY_PORT, HTTP_PORT, HTTPS_PORT, LOOKUP_PORT, Port,
    TCP_PORT,
};
use nsq_api::{NsqCluster, TlsMode};
use serde_json::{Value, json};

use super::gateway::build_discovery_rules;
use super::objects::ObjectKey;
use crate::decisions::eviction::EvictionLimit;
use crate::installation::Installation;

/// Builds the manifests of one cluster. The caller adds kind, name, labels and owner from the key.
pub struct ManifestBuilder<'a> {
    installation: &'a Installation,
    cluster: &'a NsqCluster,
    id: &'a ClusterId,
}

impl<'a> ManifestBuilder<'a> {
    /// Creates a builder for `cluster`, whose id is `id`.
    pub fn new(installation: &'a Installation, cluster: &'a NsqCluster, id: &'a ClusterId) -> Self {
        Self { installation, cluster, id }
    }

    /// Returns the objects that depend only on the spec, and whose state the status does not use.
    pub fn build_supporting_objects(&self) -> [(ObjectKey, Value); 4] {
        let (id, service) = (self.id, &self.cluster.spec.hubs.service);
        let ports: &[Port] = if self.has_tls() {
            &[TCP_PORT, HTTP_PORT, HTTPS_PORT]
        } else {
            &[TCP_PORT, HTTP_PORT]
        };
        let client_service = json!({
            "metadata": { "annotations": service.annotations },
            "spec": {
                "type": service.kind,
                "selector": id.build_selector(Component::Hub),
                "ports": build_service_ports(ports),
            },
        });
        [
            (self.build_key::<Service>(id.name.clone(), Component::Hub), client_service),
            (
                self.build_key::<Service>(id.hubs_service_name(), Component::Hub),
                build_headless_service(id.build_selector(Component::Hub)),
            ),
            (
                self.build_key::<ServiceAccount>(id.discovery_name(), Component::Discovery),
                json!({}),
            ),
            self.build_disruption_budget(
                id.discovery_name(),
                Component::Discovery,
                EvictionLimit::OneReadyPod,
            ),
        ]
    }

    /// Returns the Service, Role and RoleBinding with which discovery finds the sidecars and the
    /// pod addresses in `namespace`. In the cluster's own, it also stores the shards' records.
    pub fn build_member_objects(&self, namespace: &str) -> [(ObjectKey, Value); 3] {
        let (id, name) = (self.id, self.id.sidecars_name(namespace));
        let verbs = ["list", "watch"];
        let mut rules = vec![
            json!({
                "apiGroups": ["discovery.k8s.io"],
                "resources": ["endpointslices"],
                "verbs": verbs,
            }),
            json!({ "apiGroups": [""], "resources": ["pods"], "verbs": verbs }),
        ];
        rules.extend(build_discovery_rules(id, namespace));
        if namespace == id.namespace {
            rules.push(json!({
                "apiGroups": [""],
                "resources": ["configmaps"],
                "resourceNames": [id.config_map_name()],
                "verbs": verbs,
            }));
            rules.push(json!({
                "apiGroups": [""],
                "resources": ["configmaps"],
                "resourceNames": list_part_names(id),
                "verbs": ["get"],
            }));
            rules.push(json!({
                "apiGroups": [""],
                "resources": ["configmaps"],
                "resourceNames": [id.shards_config_map_name()],
                "verbs": ["get", "list", "watch", "update"],
            }));
            rules.push(json!({
                "apiGroups": [""],
                "resources": ["persistentvolumeclaims"],
                "verbs": verbs,
            }));
        }
        let binding = json!({
            "roleRef": { "apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": name },
            "subjects": [{
                "kind": "ServiceAccount",
                "namespace": id.namespace,
                "name": id.discovery_name(),
            }],
        });
        [
            (
                ObjectKey::new::<Service>(namespace, name.clone(), Component::Sidecar),
                build_headless_service(id.build_joined_pod_selector()),
            ),
            (
                ObjectKey::new::<Role>(namespace, name.clone(), Component::Discovery),
                json!({ "rules": rules }),
            ),
            (ObjectKey::new::<RoleBinding>(namespace, name, Component::Discovery), binding),
        ]
    }

    /// Returns discovery's Service.
    pub fn build_lookup_service(&self) -> (ObjectKey, Value) {
        let spec = json!({
            "selector": self.id.build_selector(Component::Discovery),
            "ports": build_service_ports(&[LOOKUP_PORT, GATEWAY_PORT]),
        });
        (
            self.build_key::<Service>(self.id.lookup_service_name(), Component::Discovery),
            json!({ "spec": spec }),
        )
    }

    /// Returns the key of the hubs' StatefulSet.
    pub fn build_hub_key(&self) -> ObjectKey {
        self.build_key::<StatefulSet>(self.id.hub_name(), Component::Hub)
    }

    /// Returns the hubs' PodDisruptionBudget.
    pub fn build_hub_disruption_budget(&self, limit: EvictionLimit) -> (ObjectKey, Value) {
        self.build_disruption_budget(self.id.hub_name(), Component::Hub, limit)
    }

    fn build_disruption_budget(
        &self,
        name: String,
        component: Component,
        limit: EvictionLimit,
    ) -> (ObjectKey, Value) {
        let (max_unavailable, unhealthy_policy) = match limit {
            EvictionLimit::OneReadyPod => (1, "AlwaysAllow"),
            EvictionLimit::UnreadyPods => (0, "AlwaysAllow"),
            EvictionLimit::NoPod => (0, "IfHealthyBudget"),
        };
        let spec = json!({
            "maxUnavailable": max_unavailable,
            "unhealthyPodEvictionPolicy": unhealthy_policy,
            "selector": { "matchLabels": self.id.build_selector(component) },
        });
        (self.build_key::<PodDisruptionBudget>(name, component), json!({ "spec": spec }))
    }

    fn has_tls(&self) -> bool {
        self.cluster.spec.tls.mode != TlsMode::Disabled
    }

    fn build_key<K: Resource<DynamicType = ()>>(
        &self,
        name: String,
        component: Component,
    ) -> ObjectKey {
        ObjectKey::new::<K>(&self.id.namespace, name, component)
    }
}

/// Returns a Service that lists its pods whether or not they are ready.
fn build_headless_service(selector: Value) -> Value {
    json!({ "spec": {
        "clusterIP": "None",
        "publishNotReadyAddresses": true,
        "selector": selector,
        "ports": build_service_ports(&BROKER_PORTS),
    } })
}

/// Targets are numeric, because before Kubernetes 1.33 an EndpointSlice omits the named ports of a
/// native sidecar.
fn build_service_ports(ports: &[Port]) -> Value {
    let build_port = |port: &Port| {
        json!({
            "name": port.service_port_name(),
            "port": port.number,
            "targetPort": port.number,
            "protocol": "TCP",
        })
    };
    ports.iter().map(build_port).collect()
}

#[cfg(test)]
mod tests;
