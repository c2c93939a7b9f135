//! Reduces a hub's claim and pod to what a volume's growth depends on.

use std::time::Duration;

use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use k8s_openapi::api::storage::v1::StorageClass;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::DynamicObject;
use nsq_api::Quantity;
use nsq_api::names::{BROKER_CONTAINER, COMPONENT_LABEL};
use nsq_api::volume_claim::{read_capacity, read_request};
use nsq_discovery::overview::Convergence;

use crate::decisions::rollout::{HubHealth, get_hub_health};
use crate::decisions::scale_down::may_have_data;

/// Keeps the pod of a stopped hub, and so its termination message, until the replacement ends.
pub const REPLACEMENT_FINALIZER: &str = "kube-nsq.dev/volume-replacement";
/// The termination message of a hub that leaves no message outside its replicas.
const EMPTY_STORE_MESSAGE: &str = "unreplicated messages: 0";

/// The state of a hub's claim.
#[derive(Clone, Debug, Default)]
pub struct ClaimState {
    pub request_bytes: u64,
    /// `None` while the claim is unbound, or if its volume has no practical limit.
    pub capacity: Option<Quantity>,
    pub is_bound: bool,
    pub is_deleting: bool,
    /// Whether the StatefulSet created the claim, and it has never had a volume.
    pub is_disposable: bool,
    pub is_expandable: bool,
    /// The storage driver's error for the last expansion.
    pub resize_error: Option<String>,
    pub age: Duration,
}

/// The state of a hub's pod.
#[derive(Clone, Copy, Debug)]
pub struct PodState {
    pub health: HubHealth,
    /// Whether the pod has not started, and is not being deleted.
    pub is_pending: bool,
    /// Whether it has [`REPLACEMENT_FINALIZER`].
    pub has_finalizer: bool,
    /// The time since the end of its grace period, if it is being deleted.
    pub time_since_deletion: Option<Duration>,
    /// `None` until the pod has ended.
    pub exit: Option<BrokerExit>,
}

/// What a hub has left in its unreplicated store.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BrokerExit {
    Empty,
    MayHoldMessages,
}

impl ClaimState {
    /// Reads `claim`, whose StorageClass is among `classes` if it exists.
    pub fn from_claim(
        claim: &PersistentVolumeClaim,
        classes: &[StorageClass],
        now: Timestamp,
    ) -> Self {
        let status = claim.status.clone().unwrap_or_default();
        let resize_error = (status.conditions.into_iter().flatten())
            .find(|condition| condition.type_.ends_with("ResizeError"))
            .map(|condition| condition.message.unwrap_or(condition.type_));
        Self {
            request_bytes: read_request(claim).map_or(0, |size| size.to_bytes()),
            capacity: read_capacity(claim),
            is_bound: status.phase.as_deref() == Some("Bound"),
            is_deleting: claim.metadata.deletion_timestamp.is_some(),
            is_disposable: claim.labels().contains_key(COMPONENT_LABEL) && !may_have_data(claim),
            is_expandable: find_class(claim, classes)
                .is_some_and(|class| class.allow_volume_expansion == Some(true)),
            resize_error,
            age: measure_age(&claim.metadata.creation_timestamp, now).unwrap_or_default(),
        }
    }

    /// Whether the claim has a volume that is smaller than `size`.
    pub fn is_undersized(&self, size: &Quantity) -> bool {
        let is_smaller = |capacity: &Quantity| capacity.to_bytes() < size.to_bytes();
        self.is_bound && !self.is_deleting && self.capacity.as_ref().is_some_and(is_smaller)
    }

    /// Whether only a new claim can reach `size`. One that already requests it would be replaced
    /// forever.
    pub fn needs_replacement(&self, size: &Quantity) -> bool {
        self.is_undersized(size) && !self.is_expandable && self.request_bytes < size.to_bytes()
    }
}

impl PodState {
    /// Reads a hub's `pod`.
    pub fn from_pod(pod: &Pod, convergence: Option<&Convergence>, now: Timestamp) -> Self {
        let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
        let time_since_deletion = measure_age(&pod.metadata.deletion_timestamp, now);
        Self {
            health: get_hub_health(pod, convergence),
            is_pending: phase == Some("Pending") && time_since_deletion.is_none(),
            has_finalizer: has_replacement_finalizer(pod),
            time_since_deletion,
            exit: matches!(phase, Some("Succeeded" | "Failed")).then(|| read_exit(pod)),
        }
    }
}

/// Whether `pod` has [`REPLACEMENT_FINALIZER`].
pub fn has_replacement_finalizer(pod: &Pod) -> bool {
    pod.finalizers().iter().any(|name| name == REPLACEMENT_FINALIZER)
}

/// Returns the StorageClass of `claim`, if it is among `classes`.
pub fn find_class<'a>(
    claim: &PersistentVolumeClaim,
    classes: &'a [StorageClass],
) -> Option<&'a StorageClass> {
    let name = claim.spec.as_ref()?.storage_class_name.as_ref()?;
    classes.iter().find(|class| class.metadata.name.as_ref() == Some(name))
}

/// Whether the claim template of the hubs' `stateful_set` requests another size than `size`.
pub fn is_claim_template_outdated(stateful_set: &DynamicObject, size: &Quantity) -> bool {
    let pointer = "/spec/volumeClaimTemplates/0/spec/resources/requests/storage";
    let request = stateful_set.data.pointer(pointer).cloned().map(Quantity::from);
    // The API server normalizes a fractional size, which can then round differently.
    request.is_some_and(|request| request.to_bytes().abs_diff(size.to_bytes()) > 1)
}

fn read_exit(pod: &Pod) -> BrokerExit {
    let containers =
        pod.status.iter().flat_map(|status| status.container_statuses.iter().flatten());
    let is_empty = (containers.filter(|container| container.name == BROKER_CONTAINER))
        .filter_map(|container| container.state.as_ref()?.terminated.as_ref())
        .any(|run| {
            run.exit_code == 0 && run.message.as_deref().map(str::trim) == Some(EMPTY_STORE_MESSAGE)
        });
    if is_empty { BrokerExit::Empty } else { BrokerExit::MayHoldMessages }
}

/// Returns the time since `time`, which is zero if that is in the future.
fn measure_age(time: &Option<Time>, now: Timestamp) -> Option<Duration> {
    time.as_ref().map(|time| now.duration_since(time.0).try_into().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::decisions::parse_yaml;

    #[test]
    fn only_a_clean_exit_with_a_count_of_zero_proves_an_empty_store() {
        for (phase, run, expected) in [
            ("Succeeded", "exitCode: 0, message: \"unreplicated messages: 0\\n\"", Some(true)),
            ("Succeeded", "exitCode: 0, message: 'unreplicated messages: 10'", Some(false)),
            ("Succeeded", "exitCode: 0", Some(false)),
            ("Failed", "exitCode: 137, message: 'unreplicated messages: 0'", Some(false)),
            ("Running", "exitCode: 0, message: 'unreplicated messages: 0'", None),
        ] {
            let pod = parse_yaml(&format!(
                "{{metadata: {{}}, status: {{phase: {phase}, \
                 containerStatuses: [{{name: nsqd, state: {{terminated: {{{run}}}}}}}]}}}}"
            ));
            let exit = PodState::from_pod(&pod, None, Timestamp::UNIX_EPOCH).exit;
            assert_eq!(exit.map(|exit| exit == BrokerExit::Empty), expected, "{run}");
        }
    }

    #[test]
    fn claim_is_undersized_by_its_capacity_and_not_by_its_request() {
        let classes =
            [parse_yaml("{metadata: {name: a}, provisioner: x, allowVolumeExpansion: true}")];
        for (class, capacity, expected) in [
            ("a", "1Gi", (true, false)),
            ("b", "1Gi", (true, true)),
            ("b", "1100M", (false, false)),
            ("b", "8Ei", (false, false)),
        ] {
            let claim = parse_yaml(&format!(
                "{{metadata: {{}}, status: {{phase: Bound, capacity: {{storage: {capacity}}}}}, \
                 spec: {{storageClassName: {class}, resources: {{requests: {{storage: 1Gi}}}}}}}}"
            ));
            let state = ClaimState::from_claim(&claim, &classes, Timestamp::UNIX_EPOCH);
            let size = Quantity::from_static("1.1G");
            assert_eq!((state.is_undersized(&size), state.needs_replacement(&size)), expected);
        }
    }

    #[test]
    fn normalized_claim_template_is_current() {
        for (stored, size, expected) in [
            ("1536Mi", "1.5Gi", false),
            ("1181116006400m", "1.1Gi", false),
            ("1P", "1000T", false),
            ("1Gi", "2Gi", true),
        ] {
            let stateful_set = parse_yaml(&format!(
                "{{metadata: {{}}, spec: {{volumeClaimTemplates: \
                 [{{spec: {{resources: {{requests: {{storage: {stored}}}}}}}}}]}}}}"
            ));
            let size = Quantity::from_static(size);
            assert_eq!(is_claim_template_outdated(&stateful_set, &size), expected, "{stored}");
        }
    }
}
