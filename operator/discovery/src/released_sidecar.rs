//! A sidecar of release 0.1.0 checks no rights, but it does check the allowlist. So one that may hold
//! restricted messages is isolated: it gets an empty allowlist, and is omitted from lookups.

use nsq_catalog::DesiredState;
use nsq_peer::{Report, TopicReport};
use nsq_settings::Rights;

/// Decides whether to isolate a sidecar in `namespace`, whose last report has `topics`. Returns `None`
/// while none of `hub_reports` has its history and the revision of `state`, since only hubs know retained topics.
pub fn decide_isolation(
    state: &DesiredState,
    hub_reports: &[&Report],
    namespace: &str,
    topics: &[String],
) -> Option<bool> {
    let declared = state.topics.iter().map(|(name, topic)| (name, &topic.rights));
    let retained = hub_reports.iter().flat_map(|report| &report.retained_owners);
    let is_isolated = declared.chain(retained.map(|(name, topic)| (name, &topic.rights))).any(
        |(name, rights)| {
            rights.as_ref().is_some_and(|rights| {
                rights.is_restricted()
                    && (may_publish(rights, namespace) || topics.binary_search(name).is_ok())
            })
        },
    );
    let is_current = (hub_reports.iter())
        .any(|report| !report.lacks_history && report.revision >= state.revision.max(1));
    (is_isolated || is_current).then_some(is_isolated)
}

/// Returns the sorted names of the topics that have messages in `report`. A sidecar keeps those that
/// hubs deny, also after its namespace has lost the right to publish.
pub fn list_nonempty_topics(report: &Report) -> Vec<String> {
    let has_messages = |topic: &&TopicReport| {
        let mut channels = topic.channels.iter();
        topic.depth > 0
            || channels.any(|channel| channel.depth | channel.in_flight | channel.deferred > 0)
    };
    let mut names =
        Vec::from_iter(report.topics.iter().filter(has_messages).map(|topic| topic.name.clone()));
    names.sort();
    names
}

fn may_publish(rights: &Rights, namespace: &str) -> bool {
    (rights.publishers.as_ref())
        .is_none_or(|pods| pods.iter().any(|pod| pod.namespace == namespace))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn create_state(topics: Value) -> DesiredState {
        from_value(json!({ "revision": 7, "hubs": 1, "topics": topics })).unwrap()
    }

    fn create_hub_report(revision: u64, retained_owners: Value) -> Report {
        Report {
            revision,
            retained_owners: from_value(retained_owners).unwrap(),
            ..Report::default()
        }
    }

    #[test]
    fn only_the_publishers_of_a_declared_or_retained_restricted_topic_are_isolated() {
        for (rights, expected) in [
            (json!({ "owner": "shop" }), false),
            (json!({ "owner": "shop", "publishers": [{ "namespace": "bank" }] }), false),
            (json!({ "owner": "bank", "publishers": [{ "namespace": "shop" }] }), true),
            (json!({ "owner": "bank", "consumers": [] }), true),
        ] {
            let topics = json!({ "t": { "rights": rights } });
            for (declared, retained) in [(topics.clone(), json!({})), (json!({}), topics)] {
                let (state, hub) = (create_state(declared), create_hub_report(7, retained));
                assert_eq!(
                    decide_isolation(&state, &[&hub], "shop", &[]),
                    Some(expected),
                    "{rights}"
                );
            }
        }
    }

    #[test]
    fn isolation_is_not_lifted_before_a_hub_has_the_revision() {
        let (state, hub) = (create_state(json!({})), create_hub_report(6, json!({})));
        assert_eq!(decide_isolation(&state, &[], "shop", &[]), None);
        assert_eq!(decide_isolation(&state, &[&hub], "shop", &[]), None);
        let new_hub = Report { lacks_history: true, ..create_hub_report(7, json!({})) };
        assert_eq!(decide_isolation(&state, &[&new_hub], "shop", &[]), None);
    }

    #[test]
    fn former_publisher_is_isolated_while_it_holds_messages() {
        let state =
            create_state(json!({ "t": { "rights": { "owner": "bank", "publishers": [] } } }));
        let hub = create_hub_report(7, json!({}));
        for depth in [0, 1] {
            let topics = vec![TopicReport { name: "t".into(), depth, ..TopicReport::default() }];
            let topics = list_nonempty_topics(&Report { topics, ..Report::default() });
            assert_eq!(decide_isolation(&state, &[&hub], "shop", &topics), Some(depth > 0));
        }
    }
}
