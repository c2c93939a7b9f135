//! Reads the Kubernetes objects that the caller may, and reduces them to the input of a diagnosis.

use std::collections::HashMap;

use k8s_openapi::api::core::v1::{Event, PersistentVolumeClaim, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::api::{ListParams, PartialObjectMeta};
use kube::{Resource, ResourceExt};
use nsq_api::names::{self, ClusterId, Component};
use nsq_api::{Channel, NsqCluster, READY_CONDITION, Topic, keys};
use nsq_diagnosis::{
    LocalAcksTopics, ObjectState, PodState, Readiness, ResourceState, SidecarState, UnboundClaim,
    Workload,
};
use nsq_settings::Acks;

use crate::kubernetes::{Cluster, is_ready, is_sidecar_running};

/// Returns the state of the objects of `cluster` in the caller's namespace, and of its members' pods.
pub async fn fetch_object_state(cluster: &Cluster) -> anyhow::Result<ObjectState> {
    let no_selector = ListParams::default();
    let (members, non_members, topics, channels) = futures::try_join!(
        cluster.list_members(),
        cluster.list_unlabelled_pods(),
        cluster.list_objects::<Topic>(&no_selector),
        cluster.list_objects::<Channel>(&no_selector),
    )?;
    let is_own = |topic: &Topic| {
        topic.spec.cluster == cluster.id().name
            && topic.cluster_namespace() == cluster.id().namespace
    };
    let is_user_pod = |pod: &&PartialObjectMeta<Pod>| ClusterId::from_owner_labels(*pod).is_none();
    let non_members = non_members.iter().filter(is_user_pod).map(|pod| describe_pod(pod, None));
    let members = members.iter().map(|pod| describe_pod(pod, Some(classify_sidecar(pod))));
    let mut state = ObjectState {
        namespace: cluster.namespace().to_owned(),
        member_labels: vec![keys::CLUSTER_LABEL, keys::CLUSTER_NAMESPACE_LABEL],
        pods: members.chain(non_members).collect(),
        ..ObjectState::default()
    };
    if let Some(resource) = cluster.resource() {
        add_components(&mut state, cluster, resource).await?;
        let conditions = resource.status.as_ref().map(|status| &status.conditions);
        state.resources.push(describe_resource(resource, None, conditions));
        let local_topics = topics
            .iter()
            .filter(|topic| is_own(topic) && topic.spec.settings.acks == Some(Acks::Local));
        state.local_acks = Some(LocalAcksTopics {
            default_acks: resource.spec.default_acks,
            names: local_topics
                .map(|topic| (topic.name_any(), topic.topic_name().to_owned()))
                .collect(),
        });
    }
    for topic in topics.iter().filter(|topic| is_own(topic)) {
        let conditions = topic.status.as_ref().map(|status| &status.sync.conditions);
        state.resources.push(describe_resource(topic, Some(topic.topic_name()), conditions));
    }
    let topics: HashMap<_, _> = topics.iter().map(|topic| (topic.name_any(), topic)).collect();
    for channel in &channels {
        let is_local = channel.topic_namespace() == cluster.namespace();
        let topic = topics.get(&channel.spec.topic).filter(|_| is_local);
        if topic.is_none_or(|topic| is_own(topic)) {
            let status = channel.status.as_ref();
            let name = (topic.map(|topic| topic.topic_name()))
                .or(status.and_then(|status| status.topic_name.as_deref()))
                .unwrap_or(&channel.spec.topic);
            let conditions = status.map(|status| &status.sync.conditions);
            state.resources.push(describe_resource(channel, Some(name), conditions));
        }
    }
    Ok(state)
}

/// Adds the hubs, their volume claims and discovery.
async fn add_components(
    state: &mut ObjectState,
    cluster: &Cluster,
    resource: &NsqCluster,
) -> anyhow::Result<()> {
    let (id, hub_selector) = (cluster.id(), cluster.build_selector(Component::Hub));
    let (hubs, discovery, mut claims) = futures::try_join!(
        cluster.list_pods(Component::Hub),
        cluster.list_pods(Component::Discovery),
        cluster.list_objects::<PersistentVolumeClaim>(&hub_selector),
    )?;
    // Events only add detail, so a role may lack them.
    let warnings =
        cluster.list_objects::<Event>(&ListParams::default().fields("type=Warning")).await;
    let mut warnings = warnings.unwrap_or_default();
    warnings.sort_by_key(|event| to_nanos(event.last_timestamp.as_ref()));
    let find_warning = |kind: &str, is_match: &dyn Fn(&str, &Event) -> bool| {
        let event = warnings.iter().rfind(|event| {
            let object = &event.involved_object;
            object.kind.as_deref() == Some(kind)
                && object.name.as_ref().is_some_and(|name| is_match(name, event))
        });
        event?.message.clone()
    };
    let is_failed_create = |event: &Event| event.reason.as_deref() == Some("FailedCreate");
    let describe_workload = |component, pods: &[Pod], replicas: i32, creation_error| Workload {
        selector: id.format_selector(component),
        desired_count: replicas.unsigned_abs() as usize,
        pod_count: pods.len(),
        ready_count: pods.iter().filter(|pod| is_ready(pod)).count(),
        creation_error,
    };
    let error = find_warning("StatefulSet", &|name, event| {
        name == id.hub_name() && is_failed_create(event)
    });
    state.hubs = Some(describe_workload(Component::Hub, &hubs, resource.spec.hubs.replicas, error));
    let error = find_warning("ReplicaSet", &|name, event| {
        name.rsplit_once('-').is_some_and(|(name, _)| name == id.discovery_name())
            && is_failed_create(event)
    });
    let replicas = resource.spec.discovery.replicas;
    state.discovery = Some(describe_workload(Component::Discovery, &discovery, replicas, error));

    claims.retain(|claim| {
        claim.status.as_ref().and_then(|status| status.phase.as_deref()) != Some("Bound")
    });
    state.unbound_claims = Vec::from_iter(claims.into_iter().map(|claim| UnboundClaim {
        name: claim.name_any(),
        creation_time: to_nanos(claim.metadata.creation_timestamp.as_ref()),
        warning: find_warning("PersistentVolumeClaim", &|name, _| name == claim.name_any()),
        storage_class: claim.spec.and_then(|spec| spec.storage_class_name),
    }));
    Ok(())
}

fn classify_sidecar(pod: &Pod) -> SidecarState {
    let mut containers = pod.spec.iter().flat_map(|spec| spec.init_containers.iter().flatten());
    if !containers.any(|container| container.name == names::BROKER_CONTAINER) {
        SidecarState::Missing
    } else if is_sidecar_running(pod) || pod.metadata.deletion_timestamp.is_some() {
        SidecarState::Running
    } else {
        SidecarState::Down
    }
}

fn describe_pod(pod: &impl ResourceExt, sidecar: Option<SidecarState>) -> PodState {
    PodState {
        namespace: pod.namespace().unwrap_or_default(),
        name: pod.name_any(),
        creation_time: to_nanos(pod.meta().creation_timestamp.as_ref()),
        labels: pod.labels().clone(),
        annotations: pod.annotations().clone(),
        sidecar,
    }
}

fn describe_resource<K: Resource<DynamicType = ()>>(
    object: &K,
    topic: Option<&str>,
    conditions: Option<&Vec<Condition>>,
) -> ResourceState {
    let mut conditions = conditions.into_iter().flatten();
    let readiness = match conditions.find(|condition| condition.type_ == READY_CONDITION) {
        None => Readiness::Absent,
        Some(condition) if condition.status == "True" => Readiness::True,
        Some(Condition { reason, message, last_transition_time, .. }) => Readiness::False {
            reason: reason.clone(),
            message: message.clone(),
            since: to_nanos(Some(last_transition_time)),
        },
    };
    let (kind, topic) = (K::kind(&()).into_owned(), topic.map(str::to_owned));
    ResourceState { kind, name: object.name_any(), topic, readiness }
}

fn to_nanos(time: Option<&Time>) -> Option<u64> {
    time?.0.as_nanosecond().try_into().ok()
}
