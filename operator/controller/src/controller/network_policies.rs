//! Generates a cluster's NetworkPolicies from the table of its connections.

use std::collections::BTreeSet;

use k8s_openapi::api::networking::v1::NetworkPolicy;
use nsq_api::NetworkPolicySettings;
use nsq_api::config_map::Membership;
use nsq_api::names::{
    COMPONENT_LABEL, ClusterId, Component, GATEWAY_PORT, HTTP_PORT, HTTPS_PORT, LINK_PORT,
    LOOKUP_PORT, Port, TCP_PORT,
};
use serde_json::{Value, json};

use super::Context;
use super::members::record_error;
use super::objects::{ObjectKey, ObjectWriter};
use crate::decisions::observed_state::ObservedState;

/// The label that Kubernetes sets to each namespace's name.
const NAMESPACE_NAME_LABEL: &str = "kubernetes.io/metadata.name";

/// Where a connection comes from.
#[derive(Clone, Copy)]
enum Source {
    Clients,
    Monitoring,
    Sidecars,
    Hubs,
    Discovery,
    Operator,
    ApiServer,
}

/// The TCP connections that a cluster needs. A test compares the table in docs/security.md with it.
const CONNECTIONS: [(Source, Component, &[Port]); 12] = [
    (Source::Clients, Component::Hub, &[TCP_PORT, HTTP_PORT, HTTPS_PORT]),
    (Source::Clients, Component::Sidecar, &[TCP_PORT, HTTP_PORT]),
    (Source::Clients, Component::Discovery, &[LOOKUP_PORT]),
    (Source::Monitoring, Component::Hub, &[HTTP_PORT]),
    (Source::Monitoring, Component::Sidecar, &[HTTP_PORT]),
    (Source::Monitoring, Component::Discovery, &[LOOKUP_PORT]),
    (Source::Sidecars, Component::Hub, &[LINK_PORT]),
    (Source::Hubs, Component::Hub, &[LINK_PORT]),
    (Source::Discovery, Component::Hub, &[HTTP_PORT, LINK_PORT]),
    (Source::Discovery, Component::Sidecar, &[HTTP_PORT, LINK_PORT]),
    (Source::Operator, Component::Discovery, &[LOOKUP_PORT]),
    (Source::ApiServer, Component::Discovery, &[GATEWAY_PORT]),
];

/// The inputs of one cluster's policies.
struct PolicyBuilder<'a> {
    id: &'a ClusterId,
    settings: &'a NetworkPolicySettings,
    membership: &'a Membership,
    /// `None` if the operator uses its node's network, where no selector matches it.
    operator_namespace: Option<&'a str>,
}

/// Applies the cluster's NetworkPolicies, and deletes those that it no longer needs.
pub async fn reconcile_network_policies(
    context: &Context,
    writer: &ObjectWriter<'_>,
    membership: &Membership,
    observed: &mut ObservedState,
) {
    let builder = PolicyBuilder {
        id: &ClusterId::from_cluster(writer.cluster()),
        settings: &writer.cluster().spec.network_policy,
        membership,
        operator_namespace: (!context.installation.uses_host_network())
            .then(|| context.client.default_namespace()),
    };
    let mut policies = Vec::new();
    if builder.settings.enabled {
        let default_denies = context.network_policies.store().state_filter(is_default_deny);
        let namespaces =
            default_denies.iter().filter_map(|policy| policy.metadata.namespace.as_deref());
        policies = builder.build_policies(&namespaces.collect());
    }
    let desired_keys = Vec::from_iter(policies.iter().map(|(key, _)| key.clone()));
    for policy in policies {
        let namespace = policy.0.namespace().to_owned();
        if let Err(error) = writer.apply(policy).await {
            record_error(builder.id, &namespace, error, observed);
        }
    }
    observed.record_result(writer.delete_obsolete::<NetworkPolicy>(&desired_keys).await);
}

/// Whether `policy` isolates every pod of its namespace for ingress.
fn is_default_deny(policy: &NetworkPolicy) -> bool {
    policy.spec.as_ref().is_some_and(|spec| {
        let selector = spec.pod_selector.clone().unwrap_or_default();
        selector.match_labels.unwrap_or_default().is_empty()
            && selector.match_expressions.unwrap_or_default().is_empty()
            && spec.policy_types.iter().flatten().any(|policy_type| policy_type == "Ingress")
    })
}

impl PolicyBuilder<'_> {
    /// A policy that selects a pod closes all of its other ports, so sidecars get one only in
    /// `isolated_namespaces`, where it cannot affect the app.
    fn build_policies(&self, isolated_namespaces: &BTreeSet<&str>) -> Vec<(ObjectKey, Value)> {
        let id = self.id;
        let members = self.membership.namespaces.iter();
        let sidecars = (members
            .filter(|namespace| isolated_namespaces.contains(namespace.as_str())))
        .map(|namespace| (namespace, id.sidecars_name(namespace), Component::Sidecar));
        let targets = [
            (&id.namespace, id.hub_name(), Component::Hub),
            (&id.namespace, id.discovery_name(), Component::Discovery),
        ];
        (targets.into_iter().chain(sidecars))
            .map(|(namespace, name, target)| {
                (
                    ObjectKey::new::<NetworkPolicy>(namespace, name, target),
                    self.build_policy(target),
                )
            })
            .collect()
    }

    fn build_policy(&self, target: Component) -> Value {
        let connections = CONNECTIONS.iter().filter(|(_, component, _)| *component == target);
        let rules = connections.filter_map(|(source, _, ports)| {
            let ports = ports.iter().map(|port| json!({ "protocol": "TCP", "port": port.number }));
            let mut rule = json!({ "ports": ports.collect::<Value>() });
            match self.list_peers(*source) {
                // Kubernetes would read an empty list as any address.
                Some(peers) if peers.is_empty() => return None,
                Some(peers) => rule["from"] = json!(peers),
                None => {}
            }
            Some(rule)
        });
        json!({ "spec": {
            "podSelector": self.build_pod_selector(target),
            "policyTypes": ["Ingress"],
            "ingress": rules.collect::<Value>(),
        } })
    }

    /// Returns the peers that match `source`, or `None` if its address is unknown.
    fn list_peers(&self, source: Source) -> Option<Vec<Value>> {
        let Membership { namespaces, terminating_namespaces, .. } = self.membership;
        let own_namespace = self.id.namespace.as_str();
        // A namespace that is being deleted still hands off its messages.
        let members = namespaces.iter().chain(terminating_namespaces).map(String::as_str);
        let members = Vec::from_iter(BTreeSet::from_iter(members.chain([own_namespace])));
        let select_pods = |namespaces: &[&str], pods: Value| {
            let term =
                json!({ "key": NAMESPACE_NAME_LABEL, "operator": "In", "values": namespaces });
            vec![
                json!({ "namespaceSelector": { "matchExpressions": [term] }, "podSelector": pods }),
            ]
        };
        let select_component =
            |namespaces, component| select_pods(namespaces, self.build_pod_selector(component));
        let to_values = |peers: &[_]| Vec::from_iter(peers.iter().map(|peer| json!(peer)));
        let own_namespace = [own_namespace];
        Some(match source {
            Source::Clients => {
                [select_pods(&members, json!({})), to_values(&self.settings.client_peers)].concat()
            }
            Source::Monitoring => to_values(&self.settings.monitoring_peers),
            Source::Sidecars => select_component(&members, Component::Sidecar),
            Source::Hubs => select_component(&own_namespace, Component::Hub),
            Source::Discovery => select_component(&own_namespace, Component::Discovery),
            Source::Operator => {
                let labels =
                    json!({ "app.kubernetes.io/name": "kube-nsq", COMPONENT_LABEL: "operator" });
                select_pods(&[self.operator_namespace?], json!({ "matchLabels": labels }))
            }
            Source::ApiServer => return None,
        })
    }

    fn build_pod_selector(&self, component: Component) -> Value {
        let labels = match component {
            Component::Sidecar => self.id.build_joined_pod_selector(),
            _ => self.id.build_selector(component),
        };
        json!({ "matchLabels": labels })
    }
}

#[cfg(test)]
mod tests;
