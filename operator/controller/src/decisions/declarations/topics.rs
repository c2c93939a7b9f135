//! Gives each topic name to one Topic, and declares its settings and rights.

use nsq_api::{Decoded, Topic};
use nsq_settings::{DeletionPolicy, Rights, TopicSettings};

use super::{Compiler, compute_rank, get_creation_time_ns, group_by_key};
use crate::decisions::homes::HomeAssignment;
use crate::decisions::name_owners::{ClaimError, Ownership};
use crate::decisions::outcome::Outcome;
use crate::decisions::resource_set::{ResourceSet, get_name, get_namespace};

const NAME_FIELD: &str = "topicName";

impl Compiler<'_> {
    pub(super) fn declare_topics(&mut self, resources: &ResourceSet) {
        let topics = resources.topics.iter().map(|topic| (topic.topic_name(), &**topic));
        for (name, mut claimants) in group_by_key(topics) {
            let assignee = self.owners.get_assignee(name);
            claimants.sort_by_key(|&topic| {
                let rank =
                    compute_rank(&topic.metadata, topic.status.as_ref().map(|status| &status.sync));
                (Some(get_namespace(topic)) != assignee, rank)
            });
            let mut owner = None;
            for topic in claimants {
                let namespace = get_namespace(topic);
                let outcome = match (self.check_topic_claim(topic), owner) {
                    (Err(outcome), _) => outcome,
                    (Ok(()), None) => {
                        let ownership = self.owners.get_topic_ownership(name);
                        let result = self.topic_usage.charge(namespace, ownership);
                        result.err().unwrap_or_else(|| self.declare_topic(owner.insert(topic)))
                    }
                    (Ok(()), Some(owner)) if get_namespace(owner) == namespace => {
                        Outcome::reject_duplicate("Topic", get_name(owner), name)
                    }
                    (Ok(()), Some(owner)) => {
                        let error = ClaimError::OwnedBy(get_namespace(owner));
                        Outcome::from_claim_error(error, namespace, NAME_FIELD, name)
                    }
                };
                let outcome = self.finish_outcome(namespace, outcome);
                self.result.outcomes.topics.insert(topic, outcome);
            }
        }
    }

    fn check_topic_claim(&mut self, topic: &Topic) -> Result<(), Outcome> {
        let (owners, name, namespace) = (self.owners, topic.topic_name(), get_namespace(topic));
        let ownership = owners.get_topic_ownership(name);
        if !owners.is_member(namespace) {
            return self.check_former_member(namespace, ownership);
        }
        let claim_time_ns = get_creation_time_ns(&topic.metadata);
        (owners.check_claim(namespace, ownership, owners.get_assignee(name), claim_time_ns))
            .map_err(|error| Outcome::from_claim_error(error, namespace, NAME_FIELD, name))
    }

    fn declare_topic(&mut self, topic: &Decoded<Topic>) -> Outcome {
        let (owners, name, namespace) = (self.owners, topic.topic_name(), get_namespace(topic));
        let (ownership, is_member) =
            (owners.get_topic_ownership(name), owners.is_member(namespace));
        self.result.homes.insert(name.to_owned(), HomeAssignment::from_topic(topic));
        let rights = Rights::resolve(&topic.spec.access, namespace, owners.cluster_namespace());
        let result = match topic.decode_error() {
            Some(error) => Err(Outcome::reject_undecodable(error)),
            None if !is_member => Err(self.reject_non_member(namespace)),
            None => self.capacity.reserve_topic(
                owners.get_stored_topic(name),
                &topic.spec.settings,
                &rights,
            ),
        };
        let declared = self.edit_topic(name);
        let Err(outcome) = result else {
            (declared.settings, declared.rights) =
                (Some(topic.spec.settings.clone()), Some(rights));
            declared.is_transferred =
                matches!(ownership, Ownership::Owned(owner) if owner != namespace);
            return Outcome::Declared;
        };
        let stored = owners.get_stored_topic(name).and_then(|stored| stored.settings.clone());
        let may_be_declared = !owners.has_history() && ownership != Ownership::Free;
        let settings = stored.or_else(|| may_be_declared.then(|| topic.spec.settings.clone()));
        // The deletion of a resource that has no effect must not delete messages.
        let deletion_policy = DeletionPolicy::Retain;
        declared.settings = settings.map(|settings| TopicSettings { deletion_policy, ..settings });
        outcome
    }
}
