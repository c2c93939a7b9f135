//! Reconciles the NsqClusters of one namespace with their Topics and Channels in all namespaces,
//! and the namespace's own Topics and Channels that have no cluster.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use nsq_api::NsqCluster;
use nsq_api::names::ClusterId;

use super::cluster::reconcile_cluster;
use super::status_writer::StatusUpdate;
use super::volumes::release_pod;
use super::{Context, NamespaceMeta, Trigger};
use crate::decisions::cluster_status::compute_cluster_status;
use crate::decisions::first_channels::defer_first_channels;
use crate::decisions::observed_state::ObservedState;
use crate::decisions::resource_set::{ResourceSet, TopicKey, get_name, get_namespace};
use crate::decisions::resource_status::{
    compute_channel_status, compute_topic_status, is_propagating,
};
use crate::decisions::volumes::state::has_replacement_finalizer;

/// A change of a Topic triggers its cluster's namespace, and not those of its Channels. So a Channel
/// that refers to another namespace is checked at this interval for a Topic without a cluster.
const FOREIGN_TOPIC_INTERVAL: Duration = Duration::from_secs(30);

/// The result of reconciling a namespace.
#[derive(Default)]
pub struct ReconcileResult {
    pub errors: Vec<anyhow::Error>,
    /// The number of Topics and Channels that were examined.
    pub resource_count: usize,
    /// The delays after which the namespace must be reconciled even if no watch reports a change.
    pub requeue_delays: Vec<Duration>,
    /// The changed statuses of Topics and Channels, by namespace.
    updates: HashMap<String, Vec<StatusUpdate>>,
}

/// Reconciles each cluster, and starts writing the statuses that changed.
pub async fn reconcile_namespace(context: &Context, namespace: &NamespaceMeta) -> ReconcileResult {
    let (name, mut result) = (namespace.name_any(), ReconcileResult::default());
    result.errors.extend(delete_orphaned_objects(context, &name).await.err());
    let mut clusters = context.clusters.list_namespace(&name);
    clusters.retain(|cluster| context.has_active_cluster(&name, &cluster.name_any()));
    let ids: HashSet<_> = clusters.iter().map(|cluster| ClusterId::from_cluster(cluster)).collect();
    context.remove_clusters(|id| id.namespace == name && !ids.contains(id));
    for pod in context.hub_pods.list_namespace(&name) {
        let has_cluster = ClusterId::from_owner_labels(&*pod).is_some_and(|id| ids.contains(&id));
        if !has_cluster && has_replacement_finalizer(&pod) {
            result.errors.extend(release_pod(&context.client, &pod).await.err());
        }
    }

    result.add_resources_without_cluster(context, &name);
    for cluster in &clusters {
        result.reconcile_cluster(context, cluster).await;
    }
    for (namespace, updates) in std::mem::take(&mut result.updates) {
        if context.is_active_namespace(&namespace) {
            context.status_batches.start_batch(&name, namespace, updates);
        }
    }
    result
}

impl ReconcileResult {
    /// Creates the result of a reconcile that `error` has ended.
    pub fn from_error(error: anyhow::Error) -> Self {
        Self { errors: vec![error], ..Self::default() }
    }

    async fn reconcile_cluster(&mut self, context: &Context, cluster: &NsqCluster) {
        let id = ClusterId::from_cluster(cluster);
        let (topics, channels) = (context.topics.store().state(), context.channels.store().state());
        let mut resources = ResourceSet::select(&id, &topics, &channels);
        let cache = context.reconcile_caches.lock().get(&id).cloned();
        if let Some(stats) = cache.and_then(|cache| cache.get_discovery_report().stats) {
            self.requeue_delays.extend(defer_first_channels(
                &mut resources,
                &stats,
                Timestamp::now(),
            ));
        }
        // The cluster that a Channel has left, because its Topic was recreated, must remove it.
        let previous_keys = resources
            .channels
            .iter()
            .filter_map(|channel| TopicKey::from_channel_status(&channel.resource));
        let previous_namespaces =
            HashSet::<_>::from_iter(previous_keys.map(|key| key.cluster_namespace));
        for namespace in previous_namespaces.into_iter().filter(|name| *name != id.namespace) {
            context.triggers.send(Trigger::Namespace(namespace.to_owned()));
        }

        let resource_count = resources.topics.len() + resources.channels.len();
        self.resource_count = self.resource_count.max(resource_count);
        let observed = reconcile_cluster(context, cluster, &resources).await;
        let is_propagating = self.add_statuses(&resources, Some(&observed));
        let status = compute_cluster_status(cluster, &observed, is_propagating, Timestamp::now());
        if let Some(update) = status.and_then(|status| StatusUpdate::for_cluster(cluster, status)) {
            self.errors.extend(context.status_writer.write_status(update).await.err());
        }
        self.requeue_delays
            .push(context.installation.certificate_lifetime().renewal_check_interval());
        self.requeue_delays.extend(observed.outcomes.find_retry_delay());
        self.requeue_delays.extend(observed.requeue_delays);
        self.errors.extend(observed.errors);
    }

    fn add_resources_without_cluster(&mut self, context: &Context, namespace: &str) {
        let mut clusters = context.clusters.store().state();
        clusters.retain(|cluster| {
            context.has_active_cluster(get_namespace(&**cluster), get_name(&**cluster))
        });
        let ids = HashSet::<_>::from_iter(
            clusters.iter().map(|cluster| (get_namespace(&**cluster), get_name(&**cluster))),
        );
        let has_cluster = |key: TopicKey| ids.contains(&(key.cluster_namespace, key.cluster));
        let mut resources =
            ResourceSet { topics: context.topics.list_namespace(namespace), ..Default::default() };
        let channels = context.channels.list_namespace(namespace);
        self.resource_count = resources.topics.len() + channels.len();
        resources.topics.retain(|topic| !has_cluster(TopicKey::from_topic(topic)));
        if channels.iter().any(|channel| channel.topic_namespace() != namespace) {
            self.requeue_delays.push(FOREIGN_TOPIC_INTERVAL);
        }
        resources.channels = (channels.into_iter().map(|channel| context.bind_channel(channel)))
            .filter(|channel| !channel.find_topic_key().is_some_and(has_cluster))
            .collect();
        self.add_statuses(&resources, None);
    }

    /// Adds the statuses that have changed. Returns whether any resource is waiting for a broker.
    fn add_statuses(&mut self, resources: &ResourceSet, cluster: Option<&ObservedState>) -> bool {
        let (now, mut is_any_propagating) = (Timestamp::now(), false);
        for topic in &resources.topics {
            let status = compute_topic_status(topic, cluster, now);
            is_any_propagating |= is_propagating(&status.sync);
            self.add_update(StatusUpdate::if_changed(&***topic, status));
        }
        for channel in &resources.channels {
            let status = compute_channel_status(channel, cluster, now);
            is_any_propagating |= is_propagating(&status.sync);
            self.add_update(StatusUpdate::if_changed(&**channel.resource, status));
        }
        is_any_propagating
    }

    fn add_update(&mut self, update: Option<StatusUpdate>) {
        if let Some(update) = update {
            self.updates.entry(update.namespace().to_owned()).or_default().push(update);
        }
    }
}

/// Deletes objects in member namespaces whose cluster was deleted or no longer includes them. Both
/// the cluster's namespace and the member's do this, since the former may have been deleted.
async fn delete_orphaned_objects(context: &Context, name: &str) -> anyhow::Result<()> {
    let is_orphaned = |owner: &ClusterId, member: &str| {
        let is_related = owner.namespace == name || member == name;
        is_related
            && context.namespaces.get(None, member).is_some_and(|member| {
                let cluster = context.clusters.get(Some(&owner.namespace), &owner.name);
                !cluster.is_some_and(|cluster| cluster.is_member_namespace(&member))
            })
    };
    context.objects.delete_orphans(is_orphaned).await
}
