//! Turns watch events into reconcile requests.

use futures::channel::mpsc;
use kube::Resource;
use nsq_api::names::ClusterId;
use nsq_api::{Channel, Decoded, Topic};

use crate::decisions::resource_set::{TopicKey, get_namespace};

/// A request to reconcile one or more namespaces.
pub enum Trigger {
    Namespace(String),
    /// A Channel of this Topic has changed, which affects the namespace of the Topic's cluster.
    ClusterOfTopic {
        namespace: String,
        name: String,
    },
    /// A namespace was created, deleted or relabelled, which affects clusters with members.
    Membership,
    /// A ResourceQuota or LimitRange of this namespace, or of any, has changed.
    ResourcePolicy(Option<String>),
    /// A NetworkPolicy has changed, which affects clusters that generate their own.
    NetworkPolicy,
    AllNamespaces,
}

/// The sending end of the controller's trigger queue.
#[derive(Clone)]
pub struct TriggerSender(mpsc::UnboundedSender<Trigger>);

impl TriggerSender {
    /// Creates a sender and the stream that receives its triggers.
    pub fn create_channel() -> (Self, mpsc::UnboundedReceiver<Trigger>) {
        let (sender, receiver) = mpsc::unbounded();
        (Self(sender), receiver)
    }

    /// Queues `trigger`.
    pub fn send(&self, trigger: Trigger) {
        // Fails only after the controller has stopped.
        self.0.unbounded_send(trigger).ok();
    }

    /// Triggers the namespace of a changed Topic, and that of its NsqCluster.
    pub fn handle_topic_change(&self, topic: Option<&Decoded<Topic>>) {
        let Some(topic) = topic else { return self.send(Trigger::AllNamespaces) };
        for namespace in [get_namespace(topic), topic.cluster_namespace()] {
            self.send(Trigger::Namespace(namespace.to_owned()));
        }
    }

    /// Triggers the namespace of a changed Channel, and those of its recorded and current NsqCluster.
    pub fn handle_channel_change(&self, channel: Option<&Decoded<Channel>>) {
        let Some(channel) = channel else { return self.send(Trigger::AllNamespaces) };
        let recorded = TopicKey::from_channel_status(channel).map(|key| key.cluster_namespace);
        for namespace in recorded.into_iter().chain([get_namespace(channel)]) {
            self.send(Trigger::Namespace(namespace.to_owned()));
        }
        let (namespace, name) = (channel.topic_namespace().to_owned(), channel.spec.topic.clone());
        self.send(Trigger::ClusterOfTopic { namespace, name });
    }

    /// Returns a watch callback that triggers the object's namespace and that of its NsqCluster.
    pub fn create_watch_callback<K: Resource>(
        &self,
    ) -> impl Fn(Option<&K>) + Clone + Send + use<K> {
        let triggers = self.clone();
        move |object| {
            let Some(object) = object else { return triggers.send(Trigger::AllNamespaces) };
            let owner = ClusterId::from_owner_labels(object).map(|owner| owner.namespace);
            for namespace in owner.into_iter().chain(object.meta().namespace.clone()) {
                triggers.send(Trigger::Namespace(namespace));
            }
        }
    }
}
