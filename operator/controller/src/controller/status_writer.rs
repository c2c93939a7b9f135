//! Writes statuses, and records an Event for each significant condition change and each change of a
//! shard's leader.

use std::collections::HashSet;

use anyhow::Context;
use k8s_openapi::api::events::v1::Event;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, MicroTime};
use k8s_openapi::jiff::Timestamp;
use kube::api::{ApiResource, DynamicObject, ObjectMeta, Patch, PatchParams, PostParams};
use kube::core::object::HasStatus;
use kube::{Api, Client, Resource, ResourceExt};
use nsq_api::names::FIELD_MANAGER;
use nsq_api::{ChannelStatus, NsqCluster, NsqClusterStatus, READY_CONDITION, TopicStatus};
use serde_json::{Value, json};

use crate::api_error::convert_api_error;
use crate::decisions::cluster_status::{
    MEMBERS_READY_CONDITION, PROVISIONED_CONDITION, REPLICATED_CONDITION, SPREAD_CONDITION,
};
use crate::decisions::conditions::{Reason, find_condition};
use crate::decisions::shard_status::describe_leader_changes;

/// The API server rejects an Event with a longer note.
const MAX_NOTE_BYTES: usize = 1024;
const LEADER_CHANGED_REASON: &str = "LeaderChanged";

/// Writes statuses and builds Events on behalf of one operator pod.
#[derive(Clone)]
pub struct StatusWriter {
    client: Client,
    pod_name: String,
}

/// A status that differs from the stored one. Serialization is deferred, because a reconcile may
/// write only some of its updates.
pub struct StatusUpdate {
    kind: fn(&()) -> ApiResource,
    metadata: ObjectMeta,
    previous_conditions: Vec<Condition>,
    new_status: Box<dyn Status>,
    /// The notes of the Events for the shards with a new leader.
    leader_changes: Vec<String>,
}

/// The status type of an NsqCluster, Topic or Channel.
pub trait Status: Send + Sync + 'static {
    fn conditions(&self) -> &[Condition];
    fn to_json(&self) -> Value;
}

macro_rules! impl_status {
    ($type:ty, $($field:ident).+) => {
        impl Status for $type {
            fn conditions(&self) -> &[Condition] {
                &self.$($field).+
            }

            fn to_json(&self) -> Value {
                json!(self)
            }
        }
    };
}

impl_status!(NsqClusterStatus, conditions);
impl_status!(TopicStatus, sync.conditions);
impl_status!(ChannelStatus, sync.conditions);

impl StatusUpdate {
    /// Returns an update, unless `resource` already has `status`.
    pub fn if_changed<K>(resource: &K, status: K::Status) -> Option<Self>
    where
        K: Resource<DynamicType = ()> + HasStatus<Status: PartialEq + Status>,
    {
        let ObjectMeta { name, namespace, uid, resource_version, .. } = resource.meta();
        (resource.status() != Some(&status)).then(|| Self {
            kind: ApiResource::erase::<K>,
            metadata: ObjectMeta {
                name: name.clone(),
                namespace: namespace.clone(),
                uid: uid.clone(),
                resource_version: resource_version.clone(),
                ..ObjectMeta::default()
            },
            previous_conditions: resource
                .status()
                .map_or_default(|status| status.conditions().to_vec()),
            new_status: Box::new(status),
            leader_changes: Vec::new(),
        })
    }

    /// Like [`Self::if_changed`], with an Event for each shard that has a new leader.
    pub fn for_cluster(cluster: &NsqCluster, status: NsqClusterStatus) -> Option<Self> {
        let previous = cluster.status.as_ref().map_or(&[][..], |status| &status.shards);
        let leader_changes = describe_leader_changes(previous, &status.shards);
        Some(Self { leader_changes, ..Self::if_changed(cluster, status)? })
    }

    /// The namespace of the resource.
    pub fn namespace(&self) -> &str {
        self.metadata.namespace.as_deref().unwrap_or_default()
    }

    /// Whether the resource waits for brokers to apply it.
    pub fn is_propagating(&self) -> bool {
        self.new_status.conditions().iter().any(|condition| Reason::Propagating.matches(condition))
    }

    /// Whether the conditions changed, as opposed to only the statistics.
    pub fn changes_conditions(&self) -> bool {
        self.previous_conditions != self.new_status.conditions()
    }
}

fn should_record_event(current: &Condition, previous_conditions: &[Condition]) -> bool {
    let previous = find_condition(previous_conditions, &current.type_);
    match current.type_.as_str() {
        // Every edit of a Topic or Channel goes through Propagating and Synced.
        READY_CONDITION if Reason::Propagating.matches(current) => false,
        READY_CONDITION if Reason::Synced.matches(current) => {
            previous.is_some_and(Reason::is_warning)
        }
        READY_CONDITION => previous.is_none_or(|previous| previous.reason != current.reason),
        // Each hub's replacement has an Event.
        PROVISIONED_CONDITION if Reason::ReplacingVolume.matches(current) => {
            previous.is_none_or(|previous| previous.message != current.message)
        }
        REPLICATED_CONDITION
        | SPREAD_CONDITION
        | PROVISIONED_CONDITION
        | MEMBERS_READY_CONDITION => previous
            .map_or(Reason::is_warning(current), |previous| previous.reason != current.reason),
        _ => previous.is_some_and(|previous| {
            Reason::Draining.matches(previous) != Reason::Draining.matches(current)
        }),
    }
}

impl StatusWriter {
    /// Creates a writer whose Events name `pod_name` as their reporting instance.
    pub fn new(client: &Client, pod_name: &str) -> Self {
        Self { client: client.clone(), pod_name: pod_name.to_owned() }
    }

    /// Applies `update` and records its Events. A resource that was deleted is skipped.
    pub async fn write_status(&self, update: StatusUpdate) -> anyhow::Result<()> {
        let StatusUpdate { kind, metadata, previous_conditions, new_status, leader_changes } =
            update;
        let (kind, name) = (kind(&()), metadata.name.as_deref().unwrap_or_default());
        let mut target =
            DynamicObject::new(name, &kind).data(json!({ "status": new_status.to_json() }));
        target.metadata = metadata.clone();
        let namespace = target.namespace().unwrap_or_default();
        let api = Api::<DynamicObject>::namespaced_with(self.client.clone(), &namespace, &kind);
        let params = PatchParams::apply(FIELD_MANAGER).force();
        match api.patch_status(name, &params, &Patch::Apply(&target)).await {
            Err(kube::Error::Api(status)) if status.is_not_found() => return Ok(()),
            result => result
                .map_err(convert_api_error)
                .with_context(|| format!("cannot write the status of {} {name}", kind.kind))?,
        };

        let events = Api::namespaced(self.client.clone(), &namespace);
        // Ready can repeat another condition.
        let mut recorded_reasons = HashSet::new();
        let condition_events = (new_status.conditions().iter())
            .filter(|condition| should_record_event(condition, &previous_conditions))
            .filter(|condition| recorded_reasons.insert(condition.reason.clone()))
            .map(|condition| {
                self.build_event(
                    &condition.reason,
                    &condition.message,
                    Reason::is_warning(condition),
                )
            });
        let leader_events =
            leader_changes.iter().map(|note| self.build_event(LEADER_CHANGED_REASON, note, false));
        for mut event in Vec::from_iter(condition_events.chain(leader_events)) {
            event.regarding = Some(target.object_ref(&kind));
            if let Err(error) = events.create(&PostParams::default(), &event).await {
                let error = convert_api_error(error);
                tracing::warn!(%error, namespace, name, "cannot create an Event");
            }
        }
        Ok(())
    }

    /// Builds an Event without a target. kube's `Recorder` is not used: it scans all recent Events
    /// for each new one, and derives the name from the resource's, which may have the maximum
    /// length.
    pub fn build_event(&self, reason: &str, message: &str, is_warning: bool) -> Event {
        Event {
            metadata: ObjectMeta {
                generate_name: Some(format!("{FIELD_MANAGER}-")),
                ..Default::default()
            },
            type_: Some(if is_warning { "Warning" } else { "Normal" }.to_owned()),
            reason: Some(reason.to_owned()),
            note: Some(message[..message.floor_char_boundary(MAX_NOTE_BYTES)].to_owned()),
            action: Some("Reconcile".to_owned()),
            event_time: Some(MicroTime(Timestamp::now())),
            reporting_controller: Some(FIELD_MANAGER.to_owned()),
            reporting_instance: Some(self.pod_name.clone()),
            ..Event::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn becoming_ready_records_an_event_only_after_a_warning() {
        let create_condition = |reason: Reason| {
            reason.with_message("").into_condition(
                READY_CONDITION,
                &Default::default(),
                &[],
                Timestamp::UNIX_EPOCH,
            )
        };
        let has_event = |previous: Option<_>, current| {
            should_record_event(
                &create_condition(current),
                previous.map(create_condition).as_slice(),
            )
        };
        assert!(!has_event(None, Reason::Synced));
        assert!(!has_event(Some(Reason::Propagating), Reason::Synced));
        assert!(has_event(Some(Reason::TopicNotFound), Reason::Synced));
        assert!(has_event(Some(Reason::Synced), Reason::TopicNotFound));
        assert!(!has_event(Some(Reason::TopicNotFound), Reason::TopicNotFound));
    }

    #[test]
    fn replication_records_an_event_for_each_new_reason() {
        let create_condition = |reason: Reason| {
            let (metadata, now) = (ObjectMeta::default(), Timestamp::UNIX_EPOCH);
            reason.with_message("").into_condition(REPLICATED_CONDITION, &metadata, &[], now)
        };
        for (previous, current, expected) in [
            (None, Reason::InSync, false),
            (None, Reason::NoLeader, true),
            (Some(Reason::InSync), Reason::Degraded, true),
            (Some(Reason::Degraded), Reason::Degraded, false),
        ] {
            let previous = previous.map(create_condition);
            assert_eq!(
                should_record_event(&create_condition(current), previous.as_slice()),
                expected
            );
        }
    }
}
