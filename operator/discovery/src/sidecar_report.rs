//! Limits a sidecar's report to what its namespace may claim.

use nsq_auth::{Action, Principal};
use nsq_peer::{Report, check_rights};

use crate::endpoints::Endpoint;
use crate::owners::ClusterOwners;

/// Removes what the sidecar at `endpoint` may not report: a hub's fields, and the topics
/// that no pod of its namespace may use. A tenant holds the sidecar's certificate.
pub fn filter_sidecar_report(
    mut report: Report,
    endpoint: &Endpoint,
    owners: &ClusterOwners,
) -> Report {
    let any_pod =
        Principal::NamespaceAdministrator { namespace: endpoint.namespace.clone(), user: None };
    report.topics.retain(|topic| {
        [Action::Publish, Action::Subscribe]
            .into_iter()
            .any(|action| check_rights(owners, &any_pod, action, &topic.name, None).is_ok())
    });
    Report {
        name: endpoint.pod_name.clone(),
        is_hub: false,
        shard: None,
        hosted: Vec::new(),
        replicas: Vec::new(),
        retained_owners: Default::default(),
        ..report
    }
}

#[cfg(test)]
mod tests {
    use nsq_catalog::DesiredState;
    use nsq_peer::TopicReport;
    use serde_json::json;

    use super::*;

    #[test]
    fn sidecar_cannot_report_as_a_hub_or_for_a_foreign_topic() {
        let declare = |owner, consumer| {
            let consumers = json!([{ "namespace": consumer }]);
            let rights = json!({ "owner": owner, "publishers": [], "consumers": consumers });
            json!({ "settings": {}, "rights": rights })
        };
        let topics = json!({ "foreign": declare("bank", "bank"), "read": declare("bank", "shop") });
        let mut state: DesiredState =
            serde_json::from_value(json!({ "revision": 1, "hubs": 1, "topics": topics })).unwrap();
        let create_topics = |names: &[&str]| {
            let create = |name: &&str| TopicReport { name: (*name).into(), ..Default::default() };
            names.iter().map(create).collect()
        };
        let forged = Report {
            name: "main-hub-0".into(),
            is_hub: true,
            shard: Some(0),
            hosted: vec![Report::default()],
            topics: create_topics(&["foreign", "read", "undeclared"]),
            ..Report::default()
        };
        let endpoint =
            Endpoint { namespace: "shop".into(), ..Endpoint::example("app", "10.0.0.1") };
        for (is_forbidden, names) in [(false, &["read", "undeclared"][..]), (true, &["read"])] {
            state.forbids_undeclared_topics = is_forbidden;
            let expected =
                Report { name: "app".into(), topics: create_topics(names), ..Report::default() };
            let owners = ClusterOwners::new(state.clone().into(), None);
            assert_eq!(filter_sidecar_report(forged.clone(), &endpoint, &owners), expected);
        }
    }
}
