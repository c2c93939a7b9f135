use serde_json::json;

use super::Action::{Administer, Publish, Subscribe};
use super::*;

/// `NAMESPACE/NAME` is a pod, `NAMESPACE/` one of an unknown ServiceAccount, `NAMESPACE` a user.
const PRINCIPALS: [&str; 9] = [
    "",
    "payments/checkout",
    "payments/default",
    "payments/",
    "finance/billing",
    "finance/default",
    "audit/",
    "payments",
    "finance",
];

fn parse_principal(text: &str) -> Principal {
    match text.split_once('/') {
        Some((namespace, name)) => Principal::Workload {
            namespace: namespace.to_owned(),
            service_account: (!name.is_empty()).then(|| name.to_owned()),
        },
        None if text.is_empty() => Principal::Anonymous,
        None => Principal::NamespaceAdministrator { namespace: text.to_owned(), user: None },
    }
}

fn create_rights() -> Rights {
    let rights = json!({
        "owner": "payments",
        "publishers": [{ "namespace": "payments", "serviceAccount": "checkout" }],
        "consumers": [{ "namespace": "finance", "serviceAccount": "billing" }, { "namespace": "audit" }],
    });
    serde_json::from_value(rights).unwrap()
}

fn list_allowed(action: Action, resource: Resource) -> Vec<&'static str> {
    assert_eq!(authorize(&Principal::Administrator, action, resource), Ok(()));
    let is_allowed = |text: &&str| authorize(&parse_principal(text), action, resource).is_ok();
    PRINCIPALS.into_iter().filter(is_allowed).collect()
}

#[test]
fn restricted_topic_allows_only_its_lists_and_its_owners_administrators() {
    let rights = create_rights();
    let topic = Resource { topic: "t", topic_rights: Some(&rights), ..Resource::default() };
    assert_eq!(list_allowed(Publish, topic), ["payments/checkout", "payments"]);
    assert_eq!(
        list_allowed(Subscribe, topic),
        ["finance/billing", "audit/", "payments", "finance"]
    );
    assert_eq!(list_allowed(Administer, topic), ["payments"]);
}

#[test]
fn channel_of_another_namespace_is_its_own_while_that_is_a_consumer() {
    let rights = create_rights();
    let channel = Resource {
        topic: "t",
        channel: Some("c"),
        topic_rights: Some(&rights),
        channel_owner: Some("finance"),
        ..Resource::default()
    };
    assert_eq!(list_allowed(Subscribe, channel), ["finance/billing", "finance"]);
    assert_eq!(list_allowed(Administer, channel), ["finance"]);
    let withdrawn = Rights { consumers: Some(Vec::new()), ..create_rights() };
    let orphan = Resource { topic_rights: Some(&withdrawn), ..channel };
    assert_eq!(list_allowed(Subscribe, orphan), [""; 0]);
    assert_eq!(list_allowed(Administer, orphan), ["payments"]);
}

#[test]
fn channel_of_the_topic_owner_is_private_if_that_is_a_consumer() {
    let mut rights = create_rights();
    let list_subscribers = |rights: &Rights| {
        let channel = Resource {
            channel: Some("c"),
            topic_rights: Some(rights),
            channel_owner: Some("payments"),
            ..Resource::default()
        };
        list_allowed(Subscribe, channel)
    };
    assert_eq!(list_subscribers(&rights), ["finance/billing", "audit/", "payments", "finance"]);
    let owner =
        Grantee { namespace: "payments".to_owned(), service_account: Some("default".into()) };
    rights.consumers.as_mut().unwrap().push(owner);
    assert_eq!(list_subscribers(&rights), ["payments/default", "payments"]);
}

#[test]
fn undeclared_topic_is_open_unless_a_declaration_is_required() {
    let (rights, undeclared) = (create_rights(), Resource { topic: "t", ..Resource::default() });
    let forbidden = Resource { lacks_required_declaration: true, ..undeclared };
    for action in [Publish, Subscribe] {
        assert_eq!(list_allowed(action, undeclared), PRINCIPALS);
        assert_eq!(list_allowed(action, forbidden), [""; 0]);
    }
    assert_eq!(list_allowed(Administer, undeclared), [""; 0]);
    let retained = Resource { topic_rights: Some(&rights), ..forbidden };
    assert_eq!(list_allowed(Publish, retained), [""; 0]);
    assert!(list_allowed(Subscribe, retained).contains(&"audit/"));
}

#[test]
fn denial_names_the_identity_the_action_and_the_field() {
    let rights = create_rights();
    let topic = Resource { topic: "t", topic_rights: Some(&rights), ..Resource::default() };
    assert_eq!(
        authorize(&parse_principal("shop/web"), Publish, topic).unwrap_err().to_string(),
        "the ServiceAccount shop/web may not publish to the topic t: it is not in \
         spec.access.publishers of the Topic in the namespace payments"
    );
}
