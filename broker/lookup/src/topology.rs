use std::collections::BTreeSet;
use std::sync::Arc;

use nsq_catalog::{DeclaredTopic, DesiredState};
use nsq_peer::TopicReport;
use nsq_settings::Rights;

use crate::{Brokers, Node};

/// A snapshot of the live brokers, and of the declared topics and channels.
pub struct Topology {
    nodes: Vec<Node>,
    desired_state: Arc<DesiredState>,
}

impl Topology {
    /// Takes a snapshot of `brokers`.
    pub(crate) fn new(brokers: &impl Brokers) -> Self {
        Self { nodes: brokers.list_nodes(), desired_state: brokers.get_desired_state() }
    }

    /// The live brokers.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The declared topics and channels.
    pub fn desired_state(&self) -> &DesiredState {
        &self.desired_state
    }

    /// Returns each broker that has `topic`, with its report for that topic.
    pub fn find_topic_nodes(&self, topic: &str) -> impl Iterator<Item = (&Node, &TopicReport)> {
        self.nodes.iter().filter_map(move |node| Some((node, node.find_topic(topic)?)))
    }

    /// Returns the brokers that consumers of `topic` are directed to: only hubs if it is restricted,
    /// so that no tenant's pod relays or forges another's messages.
    pub(crate) fn find_serving_nodes(&self, topic: &str) -> Vec<(&Node, &TopicReport)> {
        let mut nodes = Vec::from_iter(self.find_topic_nodes(topic));
        let rights = self.desired_state.topics.get(topic).and_then(|topic| topic.rights.as_ref());
        let is_restricted = rights.is_some_and(Rights::is_restricted)
            || nodes.iter().any(|(node, report)| node.report.is_hub && report.is_restricted);
        // A standalone broker has no pod.
        nodes.retain(|(node, _)| !is_restricted || node.report.is_hub || node.location.is_none());
        nodes
    }

    /// Whether `topic`, or its `channel` if one is given, is declared or exists on any broker.
    pub fn contains(&self, topic: &str, channel: Option<&str>) -> bool {
        match channel {
            Some(channel) => self.list_channel_names(topic).contains(channel),
            None => self.is_topic_declared(topic) || self.find_topic_nodes(topic).next().is_some(),
        }
    }

    /// Whether a resource or a manifest declares `topic`.
    pub(crate) fn is_topic_declared(&self, topic: &str) -> bool {
        self.desired_state.topics.get(topic).is_some_and(DeclaredTopic::is_declared)
    }

    /// Whether a resource or a manifest declares `channel` of `topic`.
    pub(crate) fn is_channel_declared(&self, topic: &str, channel: &str) -> bool {
        self.desired_state
            .topics
            .get(topic)
            .is_some_and(|topic| topic.channels.contains_key(channel))
    }

    /// Returns the names of the topics that are declared, or exist on any broker.
    pub(crate) fn list_topic_names(&self) -> BTreeSet<&str> {
        let reported = self.nodes.iter().flat_map(|node| &node.report.topics);
        let declared = self.desired_state.iter_declared_topics().map(|(name, _)| name);
        reported.map(|topic| &topic.name).chain(declared).map(String::as_str).collect()
    }

    /// Returns the names of the channels of `topic` that are declared, or exist on any broker.
    pub(crate) fn list_channel_names(&self, topic: &str) -> BTreeSet<&str> {
        let reported =
            self.find_serving_nodes(topic).into_iter().flat_map(|(_, report)| &report.channels);
        let declared = self
            .desired_state
            .topics
            .get(topic)
            .into_iter()
            .flat_map(|topic| topic.channels.keys());
        reported.map(|channel| &channel.name).chain(declared).map(String::as_str).collect()
    }
}

#[cfg(test)]
mod tests {
    use nsq_catalog::DeclaredTopic;
    use nsq_peer::Report;

    use super::*;
    use crate::PodLocation;

    /// Creates a broker with the topic `t`, which it reports as `is_restricted`.
    fn create_node(is_hub: bool, is_restricted: bool) -> Node {
        let topics = vec![TopicReport { name: "t".into(), is_restricted, ..Default::default() }];
        Node {
            address: [10, 0, 0, 1].into(),
            name: None,
            location: Some(PodLocation { namespace: "shop".into(), node: None }),
            report: Arc::new(Report { is_hub, topics, ..Report::default() }),
        }
    }

    #[test]
    fn sidecars_are_omitted_if_the_desired_state_or_a_hub_restricts_the_topic() {
        for (publishers, is_restricted_at_hub, expected) in [
            (None, false, &[true, false][..]),
            (Some(Vec::new()), false, &[true]),
            (None, true, &[true]),
        ] {
            let rights = Some(Rights { publishers, ..Rights::with_owner("shop") });
            let topics = [("t".into(), DeclaredTopic { rights, ..Default::default() })].into();
            let topology = Topology {
                nodes: vec![create_node(true, is_restricted_at_hub), create_node(false, true)],
                desired_state: Arc::new(DesiredState { topics, ..Default::default() }),
            };
            let nodes = topology.find_serving_nodes("t");
            assert_eq!(Vec::from_iter(nodes.iter().map(|(node, _)| node.report.is_hub)), expected);
        }
    }
}
