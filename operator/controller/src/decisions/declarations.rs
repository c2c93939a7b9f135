//! Compiles a cluster's Topics and Channels into declarations, and decides the outcome of each.
//!
//! Hubs apply the deletion policy of whatever is missing. So a resource that is rejected after it
//! was declared keeps its stored declaration, or is suspended.

mod capacity;
mod channel_settings;
mod channels;
#[cfg(test)]
pub mod fixture;
mod quotas;
#[cfg(test)]
mod tests;
mod topics;

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use kube::api::ObjectMeta;
use nsq_api::SyncStatus;
use nsq_api::names::ClusterId;
use nsq_catalog::DeclaredTopic;

use self::capacity::Capacity;
use self::quotas::QuotaUsage;
use super::conditions::Reason;
use super::homes::HomeAssignment;
use super::name_owners::{NameOwners, Ownership};
use super::outcome::{Outcome, Outcomes};
use super::resource_set::ResourceSet;

const PENDING_RETRY_DELAY: Duration = Duration::from_secs(2);
/// No watch reports that a name was freed through the HTTP API.
const TAKEN_NAME_RETRY_DELAY: Duration = Duration::from_secs(10);

/// What a cluster's resources declare.
#[derive(Default)]
pub struct Declarations {
    /// Without home hubs, and without the rights of dead-letter topics.
    pub topics: BTreeMap<String, DeclaredTopic>,
    /// The home hub in the status and in the spec of each topic's Topic.
    pub homes: HashMap<String, HomeAssignment>,
    /// See [`nsq_catalog::DesiredState::is_partial`].
    pub is_partial: bool,
    pub outcomes: ResourceOutcomes,
}

/// The outcomes of a cluster's resources.
#[derive(Default)]
pub struct ResourceOutcomes {
    pub topics: Outcomes,
    pub channels: Outcomes,
}

struct Compiler<'a> {
    owners: &'a NameOwners<'a>,
    now_ns: u64,
    result: Declarations,
    capacity: Capacity,
    /// The namespace of each dead-letter topic that has no declaration of its own.
    dead_letter_owners: HashMap<String, &'a str>,
    /// The number of regular expressions that were compiled for each namespace.
    regex_counts: HashMap<&'a str, usize>,
    topic_usage: QuotaUsage,
    channel_usage: QuotaUsage,
}

impl Declarations {
    /// Compiles `resources`, in time that is nearly linear in their number.
    pub fn compile(resources: &ResourceSet, owners: &NameOwners, now_ns: u64) -> Self {
        let mut compiler = Compiler {
            owners,
            now_ns,
            result: Self::default(),
            capacity: Capacity::new(owners),
            dead_letter_owners: HashMap::new(),
            regex_counts: HashMap::new(),
            topic_usage: QuotaUsage::count_topics(resources, owners),
            channel_usage: QuotaUsage::count_channels(resources, owners),
        };
        compiler.declare_topics(resources);
        compiler.declare_channels(resources);
        compiler.result.topics.retain(|_, topic| *topic != DeclaredTopic::default());
        compiler.result
    }
}

impl ResourceOutcomes {
    /// Returns when to compile again even if no resource changes, if that can change an outcome.
    pub fn find_retry_delay(&self) -> Option<Duration> {
        let delays =
            self.topics.iter().chain(self.channels.iter()).filter_map(|outcome| match outcome {
                Outcome::Declared => None,
                Outcome::Pending => Some(PENDING_RETRY_DELAY),
                Outcome::Rejected(update) => {
                    matches!(update.reason(), Reason::NameTaken | Reason::QuotaExceeded)
                        .then_some(TAKEN_NAME_RETRY_DELAY)
                }
            });
        delays.min()
    }
}

impl Compiler<'_> {
    /// Returns the declaration of `topic`. Without a Topic it keeps the rights that it has now.
    fn edit_topic(&mut self, topic: &str) -> &mut DeclaredTopic {
        self.result.topics.entry(topic.to_owned()).or_insert_with(|| DeclaredTopic {
            rights: self.owners.get_rights(topic).cloned(),
            ..DeclaredTopic::default()
        })
    }

    /// A namespace that is no longer a member keeps what it owns, and gets nothing else.
    fn check_former_member(
        &mut self,
        namespace: &str,
        ownership: Ownership,
    ) -> Result<(), Outcome> {
        if ownership == Ownership::Unknown {
            self.record_undecided();
        }
        match ownership == Ownership::Owned(namespace) {
            true => Ok(()),
            false => Err(self.reject_non_member(namespace)),
        }
    }

    fn reject_non_member(&self, namespace: &str) -> Outcome {
        Outcome::reject_non_member(&ClusterId::from_cluster(self.owners.cluster()), namespace)
    }

    /// Returns what the status of a resource in `namespace` reports for `outcome`.
    fn finish_outcome(&mut self, namespace: &str, outcome: Outcome) -> Outcome {
        if matches!(outcome, Outcome::Pending) {
            self.record_undecided();
        }
        if self.owners.is_member(namespace) { outcome } else { self.reject_non_member(namespace) }
    }

    /// Records that a resource is omitted for now. Without a history, the hubs may have it.
    fn record_undecided(&mut self) {
        self.result.is_partial |= !self.owners.has_history();
    }
}

/// Among the resources that may have a name, the lowest rank gets it: one that is already declared,
/// or else the oldest.
fn compute_rank<'a>(metadata: &'a ObjectMeta, sync: Option<&SyncStatus>) -> impl Ord + use<'a> {
    let is_declared = sync.is_some_and(|sync| sync.revision.is_some());
    (!is_declared, &metadata.creation_timestamp, &metadata.name, &metadata.namespace)
}

fn get_creation_time_ns(metadata: &ObjectMeta) -> u64 {
    let time = metadata.creation_timestamp.as_ref();
    time.and_then(|time| time.0.as_nanosecond().try_into().ok()).unwrap_or(u64::MAX)
}

/// Groups `resources` by their key, in a deterministic order.
fn group_by_key<K: Ord, V>(resources: impl Iterator<Item = (K, V)>) -> BTreeMap<K, Vec<V>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    resources.for_each(|(key, resource)| groups.entry(key).or_default().push(resource));
    groups
}
