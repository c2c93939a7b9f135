//! Who owns each topic and channel, according to the desired state and to a hub's catalog.

use std::collections::BTreeSet;
use std::sync::Arc;

use nsq_auth::{Action, Principal};
use nsq_catalog::{DeclaredTopic, DesiredState, RetainedTopic};
use nsq_peer::{OwnerRecords, Report, check_rights};
use nsq_settings::Rights;

/// A snapshot of the owners of declared and retained names.
pub struct ClusterOwners {
    desired_state: Arc<DesiredState>,
    /// `None` while no hub is reachable.
    hub_report: Option<Arc<Report>>,
}

impl ClusterOwners {
    /// Combines `desired_state` with the retained names in `hub_report`.
    pub fn new(desired_state: Arc<DesiredState>, hub_report: Option<Arc<Report>>) -> Self {
        Self { desired_state, hub_report }
    }

    /// Returns the namespace that owns `channel`, or else `topic`.
    pub fn find_owner(&self, topic: &str, channel: Option<&str>) -> Option<&str> {
        (channel.and_then(|channel| self.find_channel_owner(topic, channel)))
            .or_else(|| Some(&self.find_topic_rights(topic)?.owner))
    }

    /// Whether `principal` may administer `topic`, or its `channel` if one is given.
    pub fn is_administrator(
        &self,
        principal: &Principal,
        topic: &str,
        channel: Option<&str>,
    ) -> bool {
        check_rights(self, principal, Action::Administer, topic, channel).is_ok()
    }

    /// Whether `principal` administers `topic`, or one of its declared or retained channels.
    pub fn is_topic_visible(&self, principal: &Principal, topic: &str) -> bool {
        let declared =
            self.find_declared(topic).into_iter().flat_map(|declared| declared.channels.keys());
        let retained = self
            .find_retained(topic)
            .into_iter()
            .flat_map(|retained| retained.channel_owners.keys());
        let mut channels = declared.chain(retained);
        self.is_administrator(principal, topic, None)
            || channels.any(|channel| self.is_administrator(principal, topic, Some(channel)))
    }

    /// Returns the declared and retained topics that are visible to `principal`.
    pub fn list_visible_topics(&self, principal: &Principal) -> BTreeSet<&str> {
        let retained = self.hub_report.iter().flat_map(|report| report.retained_owners.keys());
        let names = self.desired_state.topics.keys().chain(retained).map(String::as_str);
        names.filter(|topic| self.is_topic_visible(principal, topic)).collect()
    }

    fn find_retained(&self, topic: &str) -> Option<&RetainedTopic> {
        self.hub_report.as_ref()?.retained_owners.get(topic)
    }

    /// Hubs ignore a declaration that would take a retained topic over, so discovery does too.
    fn find_declared(&self, topic: &str) -> Option<&DeclaredTopic> {
        let is_retained =
            self.find_retained(topic).is_some_and(|retained| retained.rights.is_some());
        self.desired_state.topics.get(topic).filter(|_| !is_retained)
    }
}

impl OwnerRecords for ClusterOwners {
    fn find_topic_rights(&self, topic: &str) -> Option<&Rights> {
        match self.find_declared(topic) {
            Some(declared) => declared.rights.as_ref(),
            None => self.find_retained(topic)?.rights.as_ref(),
        }
    }

    fn find_channel_owner(&self, topic: &str, channel: &str) -> Option<&str> {
        match self.find_retained(topic).and_then(|retained| retained.channel_owners.get(channel)) {
            Some(owner) => Some(owner),
            None => self.find_declared(topic)?.find_channel_owner(channel),
        }
    }

    fn lacks_required_declaration(&self, topic: &str) -> bool {
        self.desired_state.forbids_undeclared_topics
            && self
                .find_declared(topic)
                .is_none_or(|declared| declared.settings.is_none() && declared.rights.is_none())
    }
}

#[cfg(test)]
mod tests {
    use nsq_catalog::Catalog;
    use serde_json::{Value, json};

    use super::*;

    /// Applies each of `revisions`, which are the topics of a desired state, as a hub does.
    fn apply_revisions(revisions: &[Value], is_strict: bool) -> (Catalog, ClusterOwners) {
        let (mut catalog, mut state) = (Catalog::default(), DesiredState::default());
        for (revision, topics) in (10..).zip(revisions) {
            let topics = serde_json::from_value(topics.clone()).unwrap();
            state =
                DesiredState { revision, topics, forbids_undeclared_topics: is_strict, ..state };
            catalog.apply_desired_state(&state);
        }
        let report =
            Report { retained_owners: catalog.collect_retained_owners(), ..Report::default() };
        let report = serde_json::from_value(json!(report)).unwrap();
        (catalog, ClusterOwners::new(Arc::new(state), Some(Arc::new(report))))
    }

    fn declare_orders() -> Value {
        let consumers = json!([{ "namespace": "shop" }, { "namespace": "finance" }]);
        json!({ "orders": {
            "settings": {},
            "channels": { "billing": {}, "audit": {} },
            "rights": { "owner": "shop", "publishers": [], "consumers": consumers },
            "channelOwners": { "audit": "finance" },
        } })
    }

    fn create_administrator(namespace: &str) -> Principal {
        Principal::NamespaceAdministrator { namespace: namespace.to_owned(), user: None }
    }

    #[test]
    fn decisions_equal_those_of_a_hub_after_resources_are_deleted() {
        let rights = &declare_orders()["orders"]["rights"];
        let without_channels = json!({ "orders": { "settings": {}, "rights": rights } });
        let takeover = json!({ "orders": { "settings": {}, "rights": { "owner": "other" } } });
        let list_decisions = |check: &dyn Fn(&Principal, Action, Option<&str>) -> bool| {
            let mut decisions = Vec::new();
            for principal in ["shop", "finance", "other"].map(create_administrator) {
                for action in [Action::Publish, Action::Subscribe, Action::Administer] {
                    let channels = [None, Some("billing"), Some("audit"), Some("undeclared")];
                    decisions.extend(channels.map(|channel| check(&principal, action, channel)));
                }
            }
            decisions
        };
        let history = [declare_orders(), without_channels, json!({}), takeover];
        for revision_count in 1..=history.len() {
            for is_strict in [false, true] {
                let (catalog, owners) = apply_revisions(&history[..revision_count], is_strict);
                assert_eq!(
                    list_decisions(&|principal, action, channel| {
                        check_rights(&owners, principal, action, "orders", channel).is_ok()
                    }),
                    list_decisions(&|principal, action, channel| {
                        check_rights(&catalog, principal, action, "orders", channel).is_ok()
                    }),
                    "after {revision_count} revisions, with is_strict {is_strict}"
                );
            }
        }
    }

    #[test]
    fn retained_names_keep_their_owners_and_stay_visible() {
        let (_, owners) = apply_revisions(&[declare_orders(), json!({})], false);
        let channels = [None, Some("billing"), Some("audit"), Some("undeclared")];
        let expected = ["shop", "shop", "finance", "shop"].map(Some);
        assert_eq!(channels.map(|channel| owners.find_owner("orders", channel)), expected);
        for (namespace, expected_count) in [("shop", 1), ("finance", 1), ("other", 0)] {
            let topics = owners.list_visible_topics(&create_administrator(namespace));
            assert_eq!(topics.len(), expected_count, "{namespace}");
        }
    }
}
