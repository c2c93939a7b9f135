//! The controller, which runs on the leader: it watches resources, and reconciles each namespace in
//! which one changes. The decisions that it applies are in [`crate::decisions`].
//!
//! A namespace's reconcile covers its clusters, each with its Topics and Channels in every
//! namespace, because those depend on each other through their names and rights.

mod cluster;
mod config_map;
mod discovery_watcher;
mod gateway;
mod hub_pods;
mod hubs;
mod manifests;
mod members;
mod name_client;
mod namespace;
mod network_policies;
mod objects;
mod pod_template;
mod secrets;
mod shard_records;
mod state_store;
mod status_batches;
mod status_writer;
mod triggers;
mod unsent_messages;
mod volume_claims;
mod volumes;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::{FutureExt, StreamExt, stream};
use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::Client;
use kube::api::PartialObjectMeta;
use kube::runtime::controller::{Action, Config, applier};
use kube::runtime::reflector::ObjectRef;
use nsq_api::cache::Cache;
use nsq_api::names::ClusterId;
use nsq_api::{Channel, Decoded, Members, NsqCluster, Topic};
use parking_lot::Mutex;

use self::cluster::ReconcileCache;
use self::hub_pods::HubPods;
use self::namespace::ReconcileResult;
use self::objects::ObjectCaches;
use self::status_batches::StatusBatches;
use self::status_writer::StatusWriter;
use self::triggers::{Trigger, TriggerSender};
use crate::api_error::is_conflict;
use crate::decisions::resource_set::{BoundChannel, ChannelResource};
use crate::installation::Installation;
use crate::metrics::METRICS;
use crate::resource_budget::watch_resources;
use crate::resource_policy::ResourcePolicyCache;

type NamespaceMeta = PartialObjectMeta<Namespace>;

/// The delay before each reconcile, which batches changes and lets the caches receive the previous
/// reconcile's writes.
const DEBOUNCE_DELAY: Duration = Duration::from_millis(50);
/// The cost of a reconcile and of a new revision is proportional to the number of Topics and
/// Channels. Scaling the interval likewise keeps the cost of a long burst of changes linear.
const MIN_INTERVAL_PER_RESOURCE: Duration = Duration::from_micros(200);
/// Bounds that interval, so that a change of access reaches the brokers within 5 s.
const MAX_MIN_INTERVAL: Duration = Duration::from_secs(1);
/// Without it, a request on a dead connection would block its namespace for 15 minutes.
const RECONCILE_TIMEOUT: Duration = Duration::from_mins(2);
const MIN_RETRY_DELAY: Duration = Duration::from_millis(500);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(60);

/// The caches and clients that all reconciles share.
struct Context {
    client: Client,
    installation: Arc<Installation>,
    triggers: TriggerSender,
    namespaces: Cache<NamespaceMeta>,
    clusters: Cache<NsqCluster>,
    topics: Cache<Decoded<Topic>>,
    channels: Cache<Decoded<Channel>>,
    resource_policies: ResourcePolicyCache,
    /// All NetworkPolicies, including those that the operator does not manage.
    network_policies: Cache<NetworkPolicy>,
    objects: ObjectCaches,
    hub_pods: HubPods,
    status_writer: StatusWriter,
    status_batches: StatusBatches,
    reconcile_caches: Mutex<HashMap<ClusterId, Arc<ReconcileCache>>>,
    /// The next backoff delay of each namespace whose last reconcile failed.
    retry_delays: Mutex<HashMap<String, Duration>>,
}

/// Runs the controller until the future is dropped. `pod_name` identifies it in Events.
pub async fn run_controller(client: Client, installation: Arc<Installation>, pod_name: &str) {
    let (triggers, trigger_stream) = TriggerSender::create_channel();
    let [namespace_triggers, topic_triggers, channel_triggers, quota_triggers, network_triggers] =
        std::array::repeat(triggers.clone());
    let status_writer = StatusWriter::new(&client, pod_name);
    let context = Arc::new(Context {
        namespaces: Cache::watch_all(&client, move |changed: Option<&NamespaceMeta>| {
            let name = changed.and_then(|namespace| namespace.metadata.name.clone());
            namespace_triggers.send(name.map_or(Trigger::AllNamespaces, Trigger::Namespace));
            namespace_triggers.send(Trigger::Membership);
        }),
        clusters: Cache::watch_all(&client, triggers.create_watch_callback()),
        resource_policies: ResourcePolicyCache::watch(&client, move |namespace| {
            quota_triggers.send(Trigger::ResourcePolicy(namespace.map(str::to_owned)));
        }),
        network_policies: Cache::watch_all(&client, move |_| {
            network_triggers.send(Trigger::NetworkPolicy);
        }),
        topics: watch_resources(&client, move |topic| topic_triggers.handle_topic_change(topic)),
        channels: watch_resources(&client, move |channel| {
            channel_triggers.handle_channel_change(channel)
        }),
        objects: ObjectCaches::watch(&client, triggers.create_watch_callback()),
        hub_pods: HubPods::watch(&client, &triggers),
        status_batches: StatusBatches::new(status_writer.clone(), triggers.clone()),
        status_writer,
        reconcile_caches: Mutex::default(),
        retry_delays: Mutex::default(),
        client,
        installation,
        triggers,
    });
    // Objects that are missing from an incomplete cache would be treated as deleted.
    tokio::join!(
        context.namespaces.wait_until_synced(),
        context.clusters.wait_until_synced(),
        context.topics.wait_until_synced(),
        context.channels.wait_until_synced(),
        context.resource_policies.wait_until_synced(),
        context.network_policies.wait_until_synced(),
        context.objects.wait_until_synced(),
        context.hub_pods.wait_until_synced(),
    );

    let queue = trigger_stream.flat_map(|trigger| {
        if matches!(trigger, Trigger::Membership | Trigger::AllNamespaces) {
            context.remove_deleted_namespaces();
        }
        stream::iter(context.list_triggered_namespaces(trigger))
    });
    let reconciles = applier(
        |namespace, context| run_reconcile(namespace, context).boxed(),
        |_, never: &!, _| match *never {},
        context.clone(),
        context.namespaces.store().clone(),
        queue.map(|name| Ok::<_, !>(ObjectRef::new(&name))),
        Config::default(),
    );
    tokio::join!(reconciles.for_each(async |_| {}), unsent_messages::run_report_loop(&context));
}

/// Reconciles `namespace`, records the result, and returns when to reconcile it again.
async fn run_reconcile(namespace: Arc<NamespaceMeta>, context: Arc<Context>) -> Result<Action, !> {
    tokio::time::sleep(DEBOUNCE_DELAY).await;
    let name = namespace.metadata.name.as_deref().unwrap_or_default();
    let start_time = Instant::now();
    let reconcile = namespace::reconcile_namespace(&context, &namespace);
    let ReconcileResult { errors, resource_count, mut requeue_delays, .. } =
        tokio::time::timeout(RECONCILE_TIMEOUT, reconcile).await.unwrap_or_else(|_| {
            let error =
                anyhow::anyhow!("timed out after {RECONCILE_TIMEOUT:?} waiting for the API server");
            ReconcileResult::from_error(error)
        });
    METRICS.record_reconcile(start_time.elapsed(), log_errors(name, &errors));

    let min_interval = MAX_MIN_INTERVAL.min(MIN_INTERVAL_PER_RESOURCE * resource_count as u32);
    tokio::time::sleep_until((start_time + min_interval).into()).await;

    let mut retry_delays = context.retry_delays.lock();
    let retry_delay = retry_delays.remove(name).unwrap_or(MIN_RETRY_DELAY);
    if !errors.is_empty() {
        retry_delays.insert(name.to_owned(), MAX_RETRY_DELAY.min(2 * retry_delay));
        requeue_delays.push(retry_delay);
    }
    Ok(requeue_delays.into_iter().min().map_or_else(Action::await_change, Action::requeue))
}

/// Logs `errors`, and returns whether any of them is not a mere write conflict.
fn log_errors(namespace: &str, errors: &[anyhow::Error]) -> bool {
    for error in errors {
        let cause = nsq_flags::format_error_chain(error.as_ref());
        if is_conflict(error) {
            tracing::debug!(namespace, "{cause}");
        } else {
            tracing::warn!(namespace, "{cause}");
        }
    }
    !errors.iter().all(is_conflict)
}

impl Context {
    /// Whether the namespace `name` exists, and is not being deleted.
    fn is_active_namespace(&self, name: &str) -> bool {
        self.namespaces
            .get(None, name)
            .is_some_and(|namespace| namespace.metadata.deletion_timestamp.is_none())
    }

    /// Whether the NsqCluster exists, and neither it nor its namespace is being deleted.
    fn has_active_cluster(&self, namespace: &str, name: &str) -> bool {
        let cluster = self.clusters.get(Some(namespace), name);
        cluster.is_some_and(|cluster| cluster.metadata.deletion_timestamp.is_none())
            && self.is_active_namespace(namespace)
    }

    fn bind_channel(&self, resource: ChannelResource) -> BoundChannel {
        let topic = self.topics.get(Some(resource.topic_namespace()), &resource.spec.topic);
        BoundChannel { resource, topic }
    }

    /// Drops the state of deleted clusters, and has their members' resources report the deletion.
    fn remove_clusters(&self, is_deleted: impl Fn(&ClusterId) -> bool) {
        if self.reconcile_caches.lock().extract_if(|id, _| is_deleted(id)).count() > 0 {
            self.triggers.send(Trigger::AllNamespaces);
        }
    }

    /// Drops the state of deleted namespaces, which are not reconciled again if the watch missed
    /// their deletion.
    fn remove_deleted_namespaces(&self) {
        let exists = |name: &str| self.namespaces.get(None, name).is_some();
        self.remove_clusters(|id| !exists(&id.namespace));
        self.retry_delays.lock().retain(|name, _| exists(name));
    }

    fn list_cluster_namespaces(&self, is_affected: impl Fn(&NsqCluster) -> bool) -> Vec<String> {
        let clusters = self.clusters.store().state_filter(is_affected);
        clusters.iter().filter_map(|cluster| cluster.metadata.namespace.clone()).collect()
    }

    fn list_triggered_namespaces(&self, trigger: Trigger) -> Vec<String> {
        match trigger {
            Trigger::Namespace(name) => vec![name],
            Trigger::ClusterOfTopic { namespace, name } => {
                let topic = self.topics.get(Some(&namespace), &name);
                Vec::from_iter(topic.map(|topic| topic.cluster_namespace().to_owned()))
            }
            Trigger::Membership => {
                self.list_cluster_namespaces(|cluster| cluster.spec.members != Members::default())
            }
            Trigger::ResourcePolicy(namespace) => self.list_cluster_namespaces(|cluster| {
                namespace.is_none() || cluster.metadata.namespace == namespace
            }),
            Trigger::NetworkPolicy => {
                self.list_cluster_namespaces(|cluster| cluster.spec.network_policy.enabled)
            }
            Trigger::AllNamespaces => {
                let namespaces = self.namespaces.store().state();
                namespaces.iter().filter_map(|namespace| namespace.metadata.name.clone()).collect()
            }
        }
    }
}
