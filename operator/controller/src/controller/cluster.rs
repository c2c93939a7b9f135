//! Reconciles the Kubernetes objects of one NsqCluster with its spec.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::AtomicU64;

use futures::future::OptionFuture;
use kube::ResourceExt;
use nsq_api::config_map::Membership;
use nsq_api::names::{ClusterId, LOOKUP_PORT};
use nsq_api::{Access, NsqCluster};
use nsq_net::Role;
use parking_lot::Mutex;

use super::config_map::ConfigMapReconciler;
use super::discovery_watcher::DiscoveryWatcher;
use super::gateway::reconcile_gateway_access;
use super::hubs::reconcile_hubs;
use super::manifests::ManifestBuilder;
use super::members::MemberReconciler;
use super::name_client::NameClient;
use super::network_policies::reconcile_network_policies;
use super::objects::{AppliedDigests, ObjectWriter};
use super::shard_records::create_missing_records;
use super::volumes::VolumeReconciler;
use super::{Context, Trigger, secrets};
use crate::decisions::observed_state::{DiscoveryReport, ObservedState, WorkloadStatus};
use crate::decisions::resource_set::ResourceSet;
use crate::resource_policy::ContainerScope;

/// The state that the leader keeps between reconciles of a cluster. Losing it only causes
/// additional API requests.
#[derive(Default)]
pub struct ReconcileCache {
    applied_digests: AppliedDigests,
    /// See [`ConfigMapReconciler::cached_revision`].
    cached_revision: AtomicU64,
    watcher: Mutex<Option<DiscoveryWatcher>>,
    members: MemberReconciler,
    volumes: VolumeReconciler,
}

/// Applies all objects of `cluster`. A failed step stops only the steps that depend on it.
pub async fn reconcile_cluster(
    context: &Context,
    cluster: &NsqCluster,
    resources: &ResourceSet,
) -> ObservedState {
    let (id, installation) = (ClusterId::from_cluster(cluster), &*context.installation);
    let policy = context.resource_policies.get_policy(&id.namespace, ContainerScope::OnlyContainer);
    let cluster = &policy.resolve_cluster(cluster);
    let cache = context.reconcile_caches.lock().entry(id.clone()).or_default().clone();
    let writer = ObjectWriter::new(&context.objects, cluster, &cache.applied_digests);
    let manifests = ManifestBuilder::new(installation, cluster, &id);
    let membership = get_membership(context, cluster);
    let namespaces = &membership.namespaces;
    let mut observed = ObservedState::default();

    let admin_token = observed.record_result(secrets::reconcile_admin_token(&writer).await);
    let authority =
        secrets::reconcile_authority(&writer, installation.certificate_lifetime()).await;
    let authority = observed.record_result(authority);
    if let Some(authority) = &authority {
        for role in [Role::Hub, Role::Discovery] {
            let result = secrets::reconcile_link_credentials(
                &writer,
                installation,
                authority,
                role,
                &id.namespace,
            );
            observed.record_result(result.await);
        }
    }
    for object in manifests.build_supporting_objects() {
        observed.record_result(writer.apply(object).await);
    }
    reconcile_network_policies(context, &writer, &membership, &mut observed).await;
    let (members, authority) = (&cache.members, authority.as_ref());
    members.reconcile(context, &writer, &manifests, authority, namespaces, &mut observed).await;
    reconcile_gateway_access(&writer, &membership).await;
    observed.record_result(create_missing_records(&context.client, &writer, &manifests).await);
    observed.discovery_report = cache.get_discovery_report();
    let discovery_address = cache.watcher.lock().as_ref().map(DiscoveryWatcher::address);
    let config_map = ConfigMapReconciler {
        client: &context.client,
        writer: &writer,
        membership: &membership,
        resources,
        name_client: (discovery_address.zip(admin_token))
            .map(|(address, admin_token)| NameClient { address, admin_token }),
        cached_revision: &cache.cached_revision,
    };
    let result = config_map.reconcile(&mut observed).await;
    observed.record_result(result);

    let lookup_service =
        observed.record_result(writer.apply(manifests.build_lookup_service()).await);
    let deployment = writer.apply(manifests.build_discovery_deployment()).await;
    observed.discovery_workload =
        observed.record_result(deployment).as_deref().map(WorkloadStatus::from_object);
    if let Some((service, workload)) = lookup_service.zip(observed.discovery_workload) {
        let address = service.data["spec"]["clusterIP"].as_str().and_then(|ip| ip.parse().ok());
        cache.set_discovery_address(context, &id, address.filter(|_| workload.ready_count > 0));
    }
    if let Some(desired_state) = &observed.desired_state {
        cache.wait_for_revision(desired_state.revision).await;
    }
    observed.discovery_report = cache.get_discovery_report();
    reconcile_hubs(context, &writer, &manifests, &mut observed).await;
    let result = cache.volumes.reconcile(context, cluster, &mut observed).await;
    observed.record_result(result);
    observed
}

fn get_membership(context: &Context, cluster: &NsqCluster) -> Membership {
    let mut membership =
        Membership { is_open: cluster.spec.access == Access::Open, ..Membership::default() };
    for namespace in
        context.namespaces.store().state_filter(|namespace| cluster.is_member_namespace(namespace))
    {
        let names = match namespace.metadata.deletion_timestamp {
            Some(_) => &mut membership.terminating_namespaces,
            None => &mut membership.namespaces,
        };
        names.insert(namespace.name_any());
    }
    membership
}

impl ReconcileCache {
    /// Returns the latest results of polling discovery.
    pub fn get_discovery_report(&self) -> DiscoveryReport {
        self.watcher.lock().as_ref().map(DiscoveryWatcher::get_report).unwrap_or_default()
    }

    async fn wait_for_revision(&self, revision: u64) {
        let wait = self.watcher.lock().as_ref().map(|watcher| watcher.wait_for_revision(revision));
        OptionFuture::from(wait).await;
    }

    /// Polls discovery at `address`, or stops polling if that is `None`.
    fn set_discovery_address(&self, context: &Context, id: &ClusterId, address: Option<IpAddr>) {
        let address = address.map(|ip| SocketAddr::new(ip, LOOKUP_PORT.number));
        let mut watcher = self.watcher.lock();
        if watcher.as_ref().map(DiscoveryWatcher::address) != address {
            let (triggers, namespace) = (context.triggers.clone(), id.namespace.clone());
            let on_change = move || triggers.send(Trigger::Namespace(namespace.clone()));
            *watcher = address.map(|address| DiscoveryWatcher::start(address, on_change));
        }
    }
}
