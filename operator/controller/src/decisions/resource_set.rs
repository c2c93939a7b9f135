//! Finds the Topics and Channels that refer to a cluster, in any namespace.

use std::collections::HashMap;
use std::sync::Arc;

use kube::Resource;
use nsq_api::names::ClusterId;
use nsq_api::{Channel, Decoded, Topic};

pub type TopicResource = Arc<Decoded<Topic>>;
pub type ChannelResource = Arc<Decoded<Channel>>;

/// An NsqCluster, and the NSQ name of a topic in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TopicKey<'a> {
    pub cluster_namespace: &'a str,
    pub cluster: &'a str,
    pub topic: &'a str,
}

/// A Channel, and the Topic that it refers to if that exists.
pub struct BoundChannel {
    pub resource: ChannelResource,
    pub topic: Option<TopicResource>,
}

/// The Topics and Channels of one cluster.
#[derive(Default)]
pub struct ResourceSet {
    pub topics: Vec<TopicResource>,
    pub channels: Vec<BoundChannel>,
    /// The Channels whose topic is unknown, and which may belong to any cluster.
    pub unbound_channels: Vec<ChannelResource>,
}

impl<'a> TopicKey<'a> {
    /// Returns the key that the spec of `topic` declares.
    pub fn from_topic(topic: &'a Topic) -> Self {
        Self {
            cluster_namespace: topic.cluster_namespace(),
            cluster: &topic.spec.cluster,
            topic: topic.topic_name(),
        }
    }

    /// Returns the key that is recorded in the status of `channel`.
    pub fn from_channel_status(channel: &'a Channel) -> Option<Self> {
        let status = channel.status.as_ref()?;
        Some(Self {
            cluster_namespace: status
                .cluster_namespace
                .as_deref()
                .unwrap_or(get_namespace(channel)),
            cluster: status.cluster.as_ref()?,
            topic: status.topic_name.as_ref()?,
        })
    }

    /// Whether the topic is in the cluster `id`.
    pub fn is_in_cluster(self, id: &ClusterId) -> bool {
        self.cluster_namespace == id.namespace && self.cluster == id.name
    }
}

impl BoundChannel {
    /// Returns the channel's topic. If its Topic was deleted, that is the one in its status, because
    /// deleting a Topic must not delete channels.
    pub fn find_topic_key(&self) -> Option<TopicKey<'_>> {
        (self.topic.as_ref().map(|topic| TopicKey::from_topic(topic)))
            .or_else(|| TopicKey::from_channel_status(&self.resource))
    }
}

impl ResourceSet {
    /// Selects the resources of the cluster `id` from those of all namespaces.
    pub fn select(id: &ClusterId, topics: &[TopicResource], channels: &[ChannelResource]) -> Self {
        let topics_by_name: HashMap<_, _> = topics
            .iter()
            .map(|topic| ((get_namespace(&**topic), get_name(&**topic)), topic))
            .collect();
        let topics = topics.iter().filter(|topic| TopicKey::from_topic(topic).is_in_cluster(id));
        let mut set = Self { topics: topics.cloned().collect(), ..Self::default() };
        for resource in channels {
            let topic = topics_by_name.get(&(resource.topic_namespace(), &*resource.spec.topic));
            let channel =
                BoundChannel { resource: resource.clone(), topic: topic.copied().cloned() };
            match channel.find_topic_key().map(|key| key.is_in_cluster(id)) {
                Some(true) => set.channels.push(channel),
                Some(false) => {}
                None => set.unbound_channels.push(channel.resource),
            }
        }
        set
    }

    /// Iterates over the channels, each with the NSQ name of its topic.
    pub fn iter_channels(&self) -> impl Iterator<Item = (&str, &BoundChannel)> {
        self.channels.iter().filter_map(|channel| Some((channel.find_topic_key()?.topic, channel)))
    }
}

/// Returns the namespace of `resource`.
pub fn get_namespace(resource: &impl Resource) -> &str {
    resource.meta().namespace.as_deref().unwrap_or_default()
}

/// Returns the `metadata.name` of `resource`.
pub fn get_name(resource: &impl Resource) -> &str {
    resource.meta().name.as_deref().unwrap_or_default()
}
