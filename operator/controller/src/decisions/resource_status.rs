//! Computes the statuses of Topics and Channels.

use k8s_openapi::jiff::Timestamp;
use kube::api::ObjectMeta;
use nsq_api::{ChannelStatus, READY_CONDITION, SyncStatus, Topic, TopicStatus};
use nsq_catalog::Home;
use nsq_discovery::overview::TopicOverview;

use super::conditions::{ConditionUpdate, Reason, derive_progress_condition, find_condition};
use super::homes::HomeAssignment;
use super::observed_state::ObservedState;
use super::outcome::Outcome;
use super::resource_set::{BoundChannel, TopicKey, get_namespace};

/// The revisions that decide whether a valid resource is Ready.
struct SyncState {
    /// The cluster's current revision, if that contains the resource's current settings.
    declared_revision: Option<u64>,
    /// The latest revision that every broker has applied.
    applied_revision: u64,
}

/// Returns the new status of `topic`. `cluster` is `None` if its NsqCluster does not exist.
pub fn compute_topic_status(
    topic: &Topic,
    cluster: Option<&ObservedState>,
    now: Timestamp,
) -> TopicStatus {
    let (key, previous) = (TopicKey::from_topic(topic), topic.status.clone().unwrap_or_default());
    let outcome = cluster.map(|cluster| cluster.outcomes.topics.get(topic));
    let sync_state = match cluster.zip(outcome) {
        Some((cluster, outcome)) => {
            get_sync_state(cluster, key, outcome, &topic.metadata, &previous.sync)
        }
        None => Err(describe_missing_cluster(key, get_namespace(topic))),
    };
    let declaring_cluster = cluster.filter(|_| matches!(outcome, Some(Outcome::Declared)));
    let declared =
        declaring_cluster.and_then(|cluster| cluster.desired_state.as_ref()?.topics.get(key.topic));
    let is_conflict = (sync_state.as_ref().err())
        .is_some_and(|update| matches!(update.reason(), Reason::NameConflict | Reason::NameTaken));
    let home = match declared {
        Some(declared) => declared.home,
        // The home is kept after the NsqCluster is deleted, because the hubs' volumes are.
        None => HomeAssignment::from_topic(topic).current.filter(|_| !is_conflict),
    };
    let is_restricted = declared
        .and_then(|topic| topic.rights.as_ref())
        .is_some_and(|rights| rights.is_restricted());
    let problem = (declared.and_then(|declared| check_home(declared.home?, topic.spec.home_hub)))
        .or_else(|| {
            let hub_count = declaring_cluster?.desired_state.as_ref()?.hubs;
            topic
                .spec
                .home_hub
                .filter(|hub| hub.unsigned_abs() >= hub_count)
                .map(describe_missing_hub)
        })
        .or_else(|| cluster.filter(|_| is_restricted).and_then(check_hub_versions));
    TopicStatus {
        sync: compute_sync_status(&topic.metadata, &previous.sync, sync_state, problem, now),
        home_hub: home.map(|home| home.hub.cast_signed()),
        moving_from_hub: home.and_then(|home| home.moving_from).map(u32::cast_signed),
        stats: declaring_cluster.map_or_else(Default::default, |cluster| {
            get_stats(cluster, key, |overview| Some(overview.stats)).unwrap_or(previous.stats)
        }),
    }
}

/// Returns the new status of `bound`. `cluster` is `None` if its NsqCluster does not exist.
pub fn compute_channel_status(
    bound: &BoundChannel,
    cluster: Option<&ObservedState>,
    now: Timestamp,
) -> ChannelStatus {
    let (channel, key) = (&**bound.resource, bound.find_topic_key());
    let (namespace, topic_namespace) = (get_namespace(channel), channel.topic_namespace());
    let mut previous = channel.status.clone().unwrap_or_default();
    let is_key_recorded = key == TopicKey::from_channel_status(channel);
    if !is_key_recorded {
        previous.sync.revision = None;
    }
    let describe_missing_topic = |fix| {
        let (topic, location) =
            (&channel.spec.topic, describe_namespace(topic_namespace, namespace));
        Reason::TopicNotFound
            .with_message(format!("Topic {topic} does not exist in {location}; {fix}"))
    };
    let outcome = cluster.map(|cluster| cluster.outcomes.channels.get(channel));
    let sync_state = match (key, cluster.zip(outcome)) {
        (None, _) => Err(describe_missing_topic("create it")),
        (Some(key), None) => Err(describe_missing_cluster(key, namespace)),
        (Some(key), Some((cluster, outcome))) => {
            get_sync_state(cluster, key, outcome, &channel.metadata, &previous.sync)
        }
    };
    let is_declared = matches!(outcome, Some(Outcome::Declared));
    let stats =
        cluster.zip(key).filter(|_| is_declared).map_or_else(Default::default, |(cluster, key)| {
            get_stats(cluster, key, |overview| {
                overview.channels.get(channel.channel_name()).copied()
            })
            .unwrap_or(previous.stats)
        });
    let problem = (is_declared && bound.topic.is_none()).then(|| {
        describe_missing_topic(
            "create it again, or delete this Channel, which still receives messages",
        )
    });
    // A Channel that never had access to another namespace's Topic must not outlive it.
    let key = key.filter(|_| is_declared || is_key_recorded || topic_namespace == namespace);
    ChannelStatus {
        sync: compute_sync_status(&channel.metadata, &previous.sync, sync_state, problem, now),
        cluster: key.map(|key| key.cluster.to_owned()),
        cluster_namespace: key
            .map(|key| key.cluster_namespace.to_owned())
            .filter(|cluster_namespace| cluster_namespace != namespace),
        topic_name: key.map(|key| key.topic.to_owned()),
        stats,
    }
}

fn get_sync_state(
    cluster: &ObservedState,
    key: TopicKey,
    outcome: &Outcome,
    metadata: &ObjectMeta,
    previous: &SyncStatus,
) -> Result<SyncState, ConditionUpdate> {
    let taken_name = find_condition(&previous.conditions, READY_CONDITION).filter(|condition| {
        Reason::NameTaken.matches(condition) && condition.observed_generation == metadata.generation
    });
    let declared_revision = match (outcome, taken_name) {
        (Outcome::Rejected(update), _) => return Err(update.clone()),
        // The hubs are asked again in every reconcile, and may not respond.
        (Outcome::Pending, Some(it)) => return Err(Reason::NameTaken.with_message(&it.message)),
        (Outcome::Pending, None) => None,
        (Outcome::Declared, _) => cluster.desired_state.as_ref().map(|state| state.revision),
    };
    // Only a sidecar that may publish can miss a channel, so no other tenant's delays this one.
    let topic = cluster.desired_state.as_ref().and_then(|state| state.topics.get(key.topic));
    let publishers = topic.and_then(|topic| topic.rights.as_ref()?.publishers.as_ref());
    let applied_revision = cluster.convergence().map_or(0, |convergence| match publishers {
        Some(pods) => {
            convergence.find_applied_revision(pods.iter().map(|grantee| &*grantee.namespace))
        }
        // Discovery may never learn the sidecars of a namespace that rejects its Role.
        None => convergence.find_applied_revision(
            (convergence.lagging_namespaces.iter())
                .filter(|(name, revision)| {
                    **revision > 0 || !cluster.member_errors.contains_key(*name)
                })
                .map(|(name, _)| name.as_str()),
        ),
    });
    Ok(SyncState { declared_revision, applied_revision })
}

/// Returns `None` until discovery has reported statistics.
fn get_stats<T: Default>(
    cluster: &ObservedState,
    key: TopicKey,
    select: impl Fn(&TopicOverview) -> Option<T>,
) -> Option<T> {
    let stats = cluster.discovery_report.stats.as_ref()?;
    Some(stats.topics.get(key.topic).and_then(select).unwrap_or_default())
}

/// Whether the resource is waiting for a broker to apply it.
pub fn is_propagating(status: &SyncStatus) -> bool {
    status.conditions.iter().any(|condition| Reason::Propagating.matches(condition))
}

/// Returns the reason why a topic is not on its requested home hub, if it is not.
fn check_home(home: Home, requested_hub: Option<i32>) -> Option<ConditionUpdate> {
    match (home.moving_from, requested_hub.filter(|hub| hub.unsigned_abs() != home.hub)) {
        (Some(source_hub), _) => Some(Reason::Moving.with_message(format!(
            "the topic is migrating from hub {source_hub} to hub {}; both of their shards must \
             have a leader, and new messages are queued until it completes",
            home.hub
        ))),
        (None, Some(hub)) => Some(describe_missing_hub(hub)),
        (None, None) => None,
    }
}

fn describe_missing_hub(hub: i32) -> ConditionUpdate {
    Reason::InvalidSpec.with_message(format!("spec.homeHub: the cluster has no hub {hub}"))
}

/// Returns the reason why `access` is not enforced, if a hub of release 0.1.0 is serving.
fn check_hub_versions(cluster: &ObservedState) -> Option<ConditionUpdate> {
    let convergence = cluster.convergence()?;
    let hub = convergence.serving_hubs.difference(&convergence.replicating_hubs).next()?;
    Some(
        Reason::Propagating
            .with_message(format!("{hub} does not enforce spec.access until it is upgraded")),
    )
}

fn describe_missing_cluster(key: TopicKey, namespace: &str) -> ConditionUpdate {
    let (name, location) = (key.cluster, describe_namespace(key.cluster_namespace, namespace));
    Reason::ClusterNotFound.with_message(format!(
        "NsqCluster {name} does not exist in {location}; create it, or recreate the Topic with the \
         cluster's namespace in spec.clusterNamespace"
    ))
}

fn describe_namespace(namespace: &str, own_namespace: &str) -> String {
    match namespace == own_namespace {
        true => "this namespace".to_owned(),
        false => format!("namespace {namespace}"),
    }
}

/// A generation is Ready once every broker has applied the revision that introduced it. It then
/// stays Ready, because a broker that starts later frees no message until it has caught up.
///
/// `problem` overrides the Ready condition, without affecting the revision.
fn compute_sync_status(
    metadata: &ObjectMeta,
    previous: &SyncStatus,
    sync_state: Result<SyncState, ConditionUpdate>,
    problem: Option<ConditionUpdate>,
    now: Timestamp,
) -> SyncStatus {
    let (revision, update) = match sync_state {
        Err(update) => (None, update),
        Ok(SyncState { declared_revision, applied_revision }) => {
            let recorded_revision =
                previous.revision.filter(|_| previous.observed_generation == metadata.generation);
            let was_ready = find_condition(&previous.conditions, READY_CONDITION)
                .is_some_and(|condition| Reason::Synced.matches(condition));
            let revision = recorded_revision.or(declared_revision.map(u64::cast_signed));
            let is_applied =
                revision.is_some_and(|revision| applied_revision >= revision.cast_unsigned());
            let update = if is_applied || recorded_revision.is_some() && was_ready {
                Reason::Synced.with_message("every broker has applied this generation")
            } else {
                Reason::Propagating.with_message(
                    "waiting for brokers to apply this generation; see the NsqCluster's conditions",
                )
            };
            (revision, update)
        }
    };
    let condition = problem.unwrap_or(update).into_condition(
        READY_CONDITION,
        metadata,
        &previous.conditions,
        now,
    );
    let progress = derive_progress_condition(&condition, &previous.conditions, now);
    let conditions = [condition].into_iter().chain(progress).collect();
    SyncStatus { observed_generation: metadata.generation, conditions, revision }
}

#[cfg(test)]
mod tests;
