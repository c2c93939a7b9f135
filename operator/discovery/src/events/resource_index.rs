//! Finds the resource that an Event regards, so that `kubectl describe` shows it.

use std::collections::{HashMap, HashSet};
use std::fmt::Debug;

use k8s_openapi::api::core::v1::ObjectReference;
use kube::api::ListParams;
use kube::{Api, Client, Resource};
use nsq_api::names::ClusterId;
use nsq_api::{Channel, NsqCluster, Topic};
use serde::de::DeserializeOwned;

/// Bounds the memory of a list in a large namespace.
const PAGE_SIZE: u32 = 500;

/// The name of the topic and that of the channel that an Event is about, if it has them.
pub type Target<'a> = (Option<&'a str>, Option<&'a str>);

/// The name of a resource's topic, and that of its channel.
type QueueNames = (String, Option<String>);

/// The Topics and Channels of one namespace that declare some targets' topics.
pub struct ResourceIndex {
    resources: HashMap<QueueNames, ObjectReference>,
    cluster: ObjectReference,
}

impl ResourceIndex {
    /// Lists the resources of `namespace`. After an error, the index lacks some.
    pub async fn load(
        client: &Client,
        id: &ClusterId,
        namespace: &str,
        targets: &[Target<'_>],
    ) -> Self {
        let names: HashSet<_> = targets.iter().filter_map(|(topic, _)| *topic).collect();
        let mut cluster = NsqCluster::new(&id.name, Default::default());
        cluster.metadata.namespace = Some(id.namespace.clone());
        let mut index = Self { resources: HashMap::new(), cluster: cluster.object_ref(&()) };
        let is_cluster = |namespace: &str, name: &str| namespace == id.namespace && name == id.name;
        if !names.is_empty() {
            let get_target = |topic: &Topic| {
                let name = topic.topic_name();
                (is_cluster(topic.cluster_namespace(), &topic.spec.cluster) && names.contains(name))
                    .then(|| (name.to_owned(), None))
            };
            index.add_resources(Api::namespaced(client.clone(), namespace), get_target).await;
        }
        if targets.iter().any(|(_, channel)| channel.is_some()) {
            let get_target = |channel: &Channel| {
                let status = channel.status.as_ref().filter(|status| {
                    let cluster_namespace =
                        status.cluster_namespace.as_deref().unwrap_or(namespace);
                    status.cluster.as_ref().is_some_and(|name| is_cluster(cluster_namespace, name))
                })?;
                let topic =
                    status.topic_name.clone().filter(|name| names.contains(name.as_str()))?;
                Some((topic, Some(channel.channel_name().to_owned())))
            };
            index.add_resources(Api::namespaced(client.clone(), namespace), get_target).await;
        }
        index
    }

    /// Returns the target's Channel, or else its Topic, or else the NsqCluster.
    pub fn find_regarded(&self, (topic, channel): Target) -> ObjectReference {
        let find_resource = |channel| self.resources.get(&(topic?.to_owned(), channel));
        let resource = find_resource(channel.map(str::to_owned)).or_else(|| find_resource(None));
        resource.unwrap_or(&self.cluster).clone()
    }

    async fn add_resources<K>(&mut self, api: Api<K>, get_target: impl Fn(&K) -> Option<QueueNames>)
    where
        K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
    {
        let mut params = ListParams::default().limit(PAGE_SIZE);
        loop {
            let page = match api.list(&params).await {
                Ok(page) => page,
                Err(error) => return tracing::warn!(%error, "cannot find the resource of an Event"),
            };
            let entries =
                page.iter().filter_map(|item| Some((get_target(item)?, item.object_ref(&()))));
            self.resources.extend(entries);
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return;
            }
        }
    }
}
