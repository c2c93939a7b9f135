//! Whether each Topic and Channel is declared, and if not, what its author must do.

use std::collections::HashMap;

use kube::Resource;
use nsq_api::names::ClusterId;

use super::conditions::{ConditionUpdate, Reason};
use super::name_owners::ClaimError;
use super::resource_set::{get_name, get_namespace};

/// The decoding error of a resource whose settings were discarded.
pub const BUDGET_EXCEEDED_MESSAGE: &str = "the namespace has used its share of the operator's memory; delete \
    Topics or Channels, or raise that memory limit, and then change this resource";

/// The result of compiling one resource.
#[derive(Clone, Debug)]
pub enum Outcome {
    /// The desired state has its current generation.
    Declared,
    /// A later reconcile decides.
    Pending,
    Rejected(ConditionUpdate),
}

/// The outcomes of the resources of one kind, by namespace, name and generation.
#[derive(Default)]
pub struct Outcomes(HashMap<(String, String, Option<i64>), Outcome>);

impl Outcomes {
    pub fn insert(&mut self, resource: &impl Resource, outcome: Outcome) {
        self.0.insert(create_key(resource), outcome);
    }

    /// Returns the outcome of `resource`, which is pending if another generation was compiled.
    pub fn get(&self, resource: &impl Resource) -> &Outcome {
        self.0.get(&create_key(resource)).unwrap_or(&Outcome::Pending)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Outcome> {
        self.0.values()
    }
}

fn create_key(resource: &impl Resource) -> (String, String, Option<i64>) {
    (get_namespace(resource).to_owned(), get_name(resource).to_owned(), resource.meta().generation)
}

impl Outcome {
    pub fn reject(reason: Reason, message: String) -> Self {
        Self::Rejected(reason.with_message(message))
    }

    pub fn reject_non_member(cluster: &ClusterId, namespace: &str) -> Self {
        Self::reject(
            Reason::NotMember,
            format!(
                "namespace {namespace} is not a member of NsqCluster {cluster}; ask the cluster's \
                 administrator to add it to spec.members"
            ),
        )
    }

    pub fn reject_duplicate(kind: &str, owner: &str, name: &str) -> Self {
        let message =
            format!("{kind} {owner} already declares the name {name}; delete one of the two");
        Self::reject(Reason::NameConflict, message)
    }

    pub fn reject_undecodable(error: &str) -> Self {
        if error == BUDGET_EXCEEDED_MESSAGE {
            return Self::reject(Reason::ClusterFull, error.to_owned());
        }
        let message =
            format!("spec cannot be decoded: {error}; correct it, or upgrade the operator");
        Self::reject(Reason::InvalidSpec, message)
    }

    /// Describes a failed claim by `namespace` to `name`, which is `topic` or `topic/channel`.
    /// `field` is the field of the spec that chooses it.
    pub fn from_claim_error(error: ClaimError, namespace: &str, field: &str, name: &str) -> Self {
        let cause = match error {
            ClaimError::OwnerUnknown => return Self::Pending,
            ClaimError::OwnedBy(owner) => format!("belongs to namespace {owner}"),
            ClaimError::AssignedTo(assignee) => format!("is assigned to namespace {assignee}"),
            ClaimError::InUse => "is in use, and no resource declares it".to_owned(),
        };
        let kind = if name.contains('/') { "channel" } else { "topic" };
        Self::reject(
            Reason::NameTaken,
            format!(
                "spec.{field}: the {kind} {name} {cause}; use another name, or ask the cluster's \
                 administrator to set spec.members.topicOwners: {{{name}: {namespace}}}"
            ),
        )
    }
}
