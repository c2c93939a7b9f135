//! Builds status conditions that follow the Kubernetes API conventions.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use k8s_openapi::jiff::Timestamp;
use kube::api::ObjectMeta;

const RECONCILING_CONDITION: &str = "Reconciling";
const STALLED_CONDITION: &str = "Stalled";

/// The reason of a condition, which also determines its status. Events use the same reasons.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Available,
    ApplyFailed,
    HubsNotReady,
    RollingOut,
    DiscoveryNotReady,
    DiscoveryUnreachable,
    Synced,
    Propagating,
    Draining,
    Scaled,
    ClusterNotFound,
    TopicNotFound,
    NameConflict,
    NotMember,
    NameTaken,
    QuotaExceeded,
    NotConsumer,
    TopicNotReady,
    HomeHubRequired,
    ClusterFull,
    InvalidSpec,
    Moving,
    HoldsHomes,
    ShardUnavailable,
    InSync,
    Degraded,
    NoQuorum,
    LeaderPending,
    ReplicaFailed,
    NoLeader,
    RecordsLost,
    NotReported,
    Spread,
    SharedNode,
    SingleZone,
    Provisioned,
    VolumePending,
    ProvisioningFailed,
    Expanding,
    ReplacingVolume,
    ResizePending,
    ResizeBlocked,
    MembersReady,
    MemberBlocked,
}

impl Reason {
    /// The reasons that require action from a user.
    const WARNINGS: [Self; 22] = [
        Self::ApplyFailed,
        Self::DiscoveryUnreachable,
        Self::ClusterNotFound,
        Self::TopicNotFound,
        Self::NameConflict,
        Self::NotMember,
        Self::NameTaken,
        Self::QuotaExceeded,
        Self::NotConsumer,
        Self::TopicNotReady,
        Self::HomeHubRequired,
        Self::ClusterFull,
        Self::InvalidSpec,
        Self::HoldsHomes,
        Self::ReplicaFailed,
        Self::NoLeader,
        Self::RecordsLost,
        Self::SharedNode,
        Self::SingleZone,
        Self::ProvisioningFailed,
        Self::ResizeBlocked,
        Self::MemberBlocked,
    ];

    /// The reasons of Ready at which a GitOps tool should stop waiting. A missing reference is not
    /// among them, since a later step of the same sync may create it.
    const STALLS: [Self; 9] = [
        Self::ApplyFailed,
        Self::ClusterFull,
        Self::HomeHubRequired,
        Self::InvalidSpec,
        Self::NameConflict,
        Self::NameTaken,
        Self::QuotaExceeded,
        Self::ProvisioningFailed,
        Self::ResizeBlocked,
    ];

    /// The value of `reason` in conditions and Events. Users and alerts match these strings.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Available => "Available",
            Self::ApplyFailed => "ApplyFailed",
            Self::HubsNotReady => "HubsNotReady",
            Self::RollingOut => "RollingOut",
            Self::DiscoveryNotReady => "DiscoveryNotReady",
            Self::DiscoveryUnreachable => "DiscoveryUnreachable",
            Self::Synced => "Synced",
            Self::Propagating => "Propagating",
            Self::Draining => "Draining",
            Self::Scaled => "Scaled",
            Self::ClusterNotFound => "ClusterNotFound",
            Self::TopicNotFound => "TopicNotFound",
            Self::NameConflict => "NameConflict",
            Self::NotMember => "NotMember",
            Self::NameTaken => "NameTaken",
            Self::QuotaExceeded => "QuotaExceeded",
            Self::NotConsumer => "NotConsumer",
            Self::TopicNotReady => "TopicNotReady",
            Self::HomeHubRequired => "HomeHubRequired",
            Self::ClusterFull => "ClusterFull",
            Self::InvalidSpec => "InvalidSpec",
            Self::Moving => "Moving",
            Self::HoldsHomes => "HoldsHomes",
            Self::ShardUnavailable => "ShardUnavailable",
            Self::InSync => "InSync",
            Self::Degraded => "Degraded",
            Self::NoQuorum => "NoQuorum",
            Self::LeaderPending => "LeaderPending",
            Self::ReplicaFailed => "ReplicaFailed",
            Self::NoLeader => "NoLeader",
            Self::RecordsLost => "RecordsLost",
            Self::NotReported => "NotReported",
            Self::Spread => "Spread",
            Self::SharedNode => "SharedNode",
            Self::SingleZone => "SingleZone",
            Self::Provisioned => "Provisioned",
            Self::VolumePending => "VolumePending",
            Self::ProvisioningFailed => "ProvisioningFailed",
            Self::Expanding => "Expanding",
            Self::ReplacingVolume => "ReplacingVolume",
            Self::ResizePending => "ResizePending",
            Self::ResizeBlocked => "ResizeBlocked",
            Self::MembersReady => "MembersReady",
            Self::MemberBlocked => "MemberBlocked",
        }
    }

    /// Whether `condition` has this reason.
    pub fn matches(self, condition: &Condition) -> bool {
        condition.reason == self.as_str()
    }

    /// Whether the reason of `condition` requires action from a user.
    pub fn is_warning(condition: &Condition) -> bool {
        Self::WARNINGS.iter().any(|reason| reason.matches(condition))
    }

    /// Pairs this reason with a human-readable `message`.
    pub fn with_message(self, message: impl Into<String>) -> ConditionUpdate {
        ConditionUpdate { reason: self, message: message.into() }
    }
}

/// The new reason and message of a condition.
#[derive(Clone, Debug)]
pub struct ConditionUpdate {
    reason: Reason,
    message: String,
}

impl ConditionUpdate {
    pub fn reason(&self) -> Reason {
        self.reason
    }

    pub fn message(&self) -> &str {
        &self.message
    }

    /// Builds the condition. It keeps the transition time from `previous` if its status is
    /// unchanged.
    pub fn into_condition(
        self,
        condition_type: &str,
        metadata: &ObjectMeta,
        previous: &[Condition],
        now: Timestamp,
    ) -> Condition {
        let status = match self.reason {
            Reason::Available
            | Reason::Synced
            | Reason::Draining
            | Reason::HoldsHomes
            | Reason::InSync
            | Reason::Provisioned
            | Reason::MembersReady
            | Reason::Spread => "True",
            Reason::NotReported => "Unknown",
            _ => "False",
        };
        let unchanged =
            find_condition(previous, condition_type).filter(|condition| condition.status == status);
        Condition {
            type_: condition_type.to_owned(),
            status: status.to_owned(),
            reason: self.reason.as_str().to_owned(),
            message: self.message,
            observed_generation: metadata.generation,
            last_transition_time: unchanged
                .map_or(Time(now), |condition| condition.last_transition_time.clone()),
        }
    }
}

/// Returns the condition from which Flux's kstatus reads that a resource is not `ready`: Stalled if
/// a user must act, and otherwise Reconciling. Both are absent instead of False.
pub fn derive_progress_condition(
    ready: &Condition,
    previous: &[Condition],
    now: Timestamp,
) -> Option<Condition> {
    let is_stalled = Reason::STALLS.iter().any(|reason| reason.matches(ready));
    let condition_type = if is_stalled { STALLED_CONDITION } else { RECONCILING_CONDITION };
    (ready.status != "True").then(|| Condition {
        type_: condition_type.to_owned(),
        status: "True".to_owned(),
        last_transition_time: find_condition(previous, condition_type)
            .map_or(Time(now), |condition| condition.last_transition_time.clone()),
        ..ready.clone()
    })
}

/// Returns the condition with `condition_type`.
pub fn find_condition<'a>(
    conditions: &'a [Condition],
    condition_type: &str,
) -> Option<&'a Condition> {
    conditions.iter().find(|condition| condition.type_ == condition_type)
}

#[cfg(test)]
mod tests {
    use super::*;

    impl std::fmt::Display for ConditionUpdate {
        fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
            write!(formatter, "{}: {}", self.reason.as_str(), self.message)
        }
    }

    #[test]
    fn reasons_keep_their_public_name_status_and_severity() {
        for (reason, name, status, is_warning) in [
            (Reason::Available, "Available", "True", false),
            (Reason::ApplyFailed, "ApplyFailed", "False", true),
            (Reason::HubsNotReady, "HubsNotReady", "False", false),
            (Reason::RollingOut, "RollingOut", "False", false),
            (Reason::DiscoveryNotReady, "DiscoveryNotReady", "False", false),
            (Reason::DiscoveryUnreachable, "DiscoveryUnreachable", "False", true),
            (Reason::Synced, "Synced", "True", false),
            (Reason::Propagating, "Propagating", "False", false),
            (Reason::Draining, "Draining", "True", false),
            (Reason::Scaled, "Scaled", "False", false),
            (Reason::ClusterNotFound, "ClusterNotFound", "False", true),
            (Reason::TopicNotFound, "TopicNotFound", "False", true),
            (Reason::NameConflict, "NameConflict", "False", true),
            (Reason::NotMember, "NotMember", "False", true),
            (Reason::NameTaken, "NameTaken", "False", true),
            (Reason::NotConsumer, "NotConsumer", "False", true),
            (Reason::TopicNotReady, "TopicNotReady", "False", true),
            (Reason::HomeHubRequired, "HomeHubRequired", "False", true),
            (Reason::InvalidSpec, "InvalidSpec", "False", true),
            (Reason::Moving, "Moving", "False", false),
            (Reason::HoldsHomes, "HoldsHomes", "True", true),
            (Reason::ShardUnavailable, "ShardUnavailable", "False", false),
            (Reason::InSync, "InSync", "True", false),
            (Reason::Degraded, "Degraded", "False", false),
            (Reason::NoQuorum, "NoQuorum", "False", false),
            (Reason::LeaderPending, "LeaderPending", "False", false),
            (Reason::ReplicaFailed, "ReplicaFailed", "False", true),
            (Reason::NoLeader, "NoLeader", "False", true),
            (Reason::RecordsLost, "RecordsLost", "False", true),
            (Reason::NotReported, "NotReported", "Unknown", false),
            (Reason::Spread, "Spread", "True", false),
            (Reason::SharedNode, "SharedNode", "False", true),
            (Reason::SingleZone, "SingleZone", "False", true),
            (Reason::Provisioned, "Provisioned", "True", false),
            (Reason::VolumePending, "VolumePending", "False", false),
            (Reason::ProvisioningFailed, "ProvisioningFailed", "False", true),
            (Reason::Expanding, "Expanding", "False", false),
            (Reason::ReplacingVolume, "ReplacingVolume", "False", false),
            (Reason::ResizePending, "ResizePending", "False", false),
            (Reason::ResizeBlocked, "ResizeBlocked", "False", true),
            (Reason::MembersReady, "MembersReady", "True", false),
            (Reason::MemberBlocked, "MemberBlocked", "False", true),
        ] {
            let condition = reason.with_message("").into_condition(
                "Ready",
                &ObjectMeta::default(),
                &[],
                Timestamp::UNIX_EPOCH,
            );
            assert_eq!((condition.reason.as_str(), condition.status.as_str()), (name, status));
            assert_eq!(Reason::is_warning(&condition), is_warning, "{name}");
        }
    }

    #[test]
    fn resource_is_stalled_only_if_no_later_apply_can_make_it_ready() {
        for (reason, expected) in [
            (Reason::Synced, None),
            (Reason::Propagating, Some("Reconciling")),
            (Reason::ClusterNotFound, Some("Reconciling")),
            (Reason::InvalidSpec, Some("Stalled")),
            (Reason::ResizeBlocked, Some("Stalled")),
        ] {
            let (metadata, now) = (ObjectMeta::default(), Timestamp::UNIX_EPOCH);
            let ready = reason.with_message("").into_condition("Ready", &metadata, &[], now);
            let condition = derive_progress_condition(&ready, &[], now);
            assert_eq!(condition.as_ref().map(|condition| condition.type_.as_str()), expected);
            assert!(
                condition.is_none_or(
                    |condition| condition.status == "True" && reason.matches(&condition)
                )
            );
        }
    }

    #[test]
    fn transition_time_changes_only_with_the_status() {
        let build = |reason: Reason, previous: &[Condition], second| {
            let now = Timestamp::from_second(second).unwrap();
            [reason.with_message("").into_condition("Ready", &ObjectMeta::default(), previous, now)]
        };
        let first = build(Reason::HubsNotReady, &[], 1);
        assert_eq!(build(Reason::RollingOut, &first, 2)[0].last_transition_time.0.as_second(), 1);
        assert_eq!(build(Reason::Available, &first, 2)[0].last_transition_time.0.as_second(), 2);
    }
}
