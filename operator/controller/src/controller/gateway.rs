//! The RBAC objects with which users of member namespaces reach discovery's gateway.

use k8s_openapi::api::rbac::v1::{Role, RoleBinding};
use nsq_api::config_map::Membership;
use nsq_api::names::{ClusterId, Component};
use serde_json::{Value, json};

use super::objects::{ObjectKey, ObjectWriter};

/// Applies the gateway's Role and RoleBinding. A failure is only logged: a policy may forbid binding
/// `system:authenticated`, and nothing but nsqctl depends on the binding.
pub async fn reconcile_gateway_access(writer: &ObjectWriter<'_>, membership: &Membership) {
    let id = ClusterId::from_cluster(writer.cluster());
    for object in build_proxy_objects(&id, membership) {
        if let Err(error) = writer.apply(object).await {
            let cause = nsq_flags::format_error_chain(error.as_ref());
            tracing::warn!(cluster = %id, cause, "nsqctl may not work in member namespaces");
        }
    }
}

/// The operator does not know the members' users, so every user may connect to the gateway, which
/// serves nothing without a credential from a member namespace.
fn build_proxy_objects(id: &ClusterId, membership: &Membership) -> [(ObjectKey, Value); 2] {
    let (name, group) = (format!("{}-gateway", id.name), "rbac.authorization.k8s.io");
    let rule = json!({
        "apiGroups": [""],
        "resources": ["services/proxy"],
        "resourceNames": [id.gateway_proxy_name()],
        "verbs": ["get"],
    });
    let has_members = membership.namespaces.iter().any(|namespace| *namespace != id.namespace);
    let users = json!({ "apiGroup": group, "kind": "Group", "name": "system:authenticated" });
    let binding = json!({
        "roleRef": { "apiGroup": group, "kind": "Role", "name": name },
        "subjects": Vec::from_iter(has_members.then_some(users)),
    });
    [
        (
            ObjectKey::new::<Role>(&id.namespace, name.clone(), Component::Discovery),
            json!({ "rules": [rule] }),
        ),
        (ObjectKey::new::<RoleBinding>(&id.namespace, name, Component::Discovery), binding),
    ]
}

/// Returns the rules with which discovery verifies credentials and records Events in `namespace`.
pub fn build_discovery_rules(id: &ClusterId, namespace: &str) -> Vec<Value> {
    let mut rules = vec![
        json!({ "apiGroups": ["events.k8s.io"], "resources": ["events"], "verbs": ["create"] }),
        json!({
            "apiGroups": ["kube-nsq.dev"],
            "resources": ["topics", "channels"],
            "verbs": ["list"],
        }),
    ];
    if namespace != id.namespace {
        rules.push(json!({
            "apiGroups": ["kube-nsq.dev"],
            "resources": ["accesstickets"],
            "verbs": ["get", "delete"],
        }));
        rules.push(json!({
            "apiGroups": [""],
            "resources": ["services"],
            "resourceNames": [id.sidecars_name(namespace)],
            "verbs": ["get"],
        }));
    }
    rules
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn users_may_proxy_only_to_the_gateway_port_and_only_if_there_are_members() {
        let id = ClusterId { namespace: "messaging".to_owned(), name: "main".to_owned() };
        for (namespaces, expected_count) in [(&["messaging"][..], 0), (&["messaging", "shop"], 1)] {
            let namespaces = namespaces.iter().map(ToString::to_string).collect();
            let membership = Membership { namespaces, ..Membership::default() };
            let [(_, role), (_, binding)] = build_proxy_objects(&id, &membership);
            assert_eq!(role["rules"][0]["resourceNames"], json!(["https:main-lookup:4162"]));
            assert_eq!(binding["subjects"].as_array().unwrap().len(), expected_count);
        }
    }
}
