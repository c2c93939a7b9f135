//! Gives each channel name to one Channel whose namespace has access to the topic.

use nsq_api::Channel;

use super::{Compiler, compute_rank, get_creation_time_ns, group_by_key};
use crate::decisions::conditions::Reason;
use crate::decisions::name_owners::{ClaimError, Ownership};
use crate::decisions::outcome::Outcome;
use crate::decisions::resource_set::{BoundChannel, ResourceSet, get_name, get_namespace};

const NAME_FIELD: &str = "channelName";

impl<'a> Compiler<'a> {
    pub(super) fn declare_channels(&mut self, resources: &'a ResourceSet) {
        let channels = (resources.iter_channels())
            .map(|(topic, channel)| ((topic, channel.resource.channel_name()), channel));
        // Every topic has its final owner before any channel names it as a dead-letter topic.
        let owning_channels: Vec<_> = (group_by_key(channels).into_iter())
            .filter_map(|((topic, name), claimants)| {
                Some((topic, self.select_channel(topic, name, claimants)?))
            })
            .collect();
        for (topic, channel) in owning_channels {
            let outcome = self.declare_channel_settings(topic, channel);
            self.record_channel_outcome(&channel.resource, outcome);
        }
    }

    /// Returns the one of `claimants` that gets the name, and rejects the others.
    fn select_channel(
        &mut self,
        topic: &str,
        name: &str,
        mut claimants: Vec<&'a BoundChannel>,
    ) -> Option<&'a BoundChannel> {
        let (owners, full_name) = (self.owners, format!("{topic}/{name}"));
        let ownership = owners.get_channel_ownership(topic, name);
        let topic_owner = self.find_topic_owner(topic).map(str::to_owned);
        // The channels of a topic's owner are transferred with the topic.
        let follows_topic = matches!(ownership, Ownership::Owned(_))
            && ownership == owners.get_topic_ownership(topic);
        let assignee =
            owners.get_assignee(&full_name).or(topic_owner.as_deref().filter(|_| follows_topic));
        claimants.sort_by_key(|&BoundChannel { resource, .. }| {
            let rank = compute_rank(
                &resource.metadata,
                resource.status.as_ref().map(|status| &status.sync),
            );
            (Some(get_namespace(&**resource)) != assignee, rank)
        });

        let mut selected = None::<&BoundChannel>;
        let stored = owners.get_stored_topic(topic);
        let mut is_suspended =
            stored.is_some_and(|stored| stored.suspended_channels.contains(name));
        for channel in claimants {
            let namespace = get_namespace(&*channel.resource);
            let reject =
                |error| Outcome::from_claim_error(error, namespace, NAME_FIELD, &full_name);
            // A topic's owner may adopt any channel that clients have created.
            let claim_time_ns = match topic_owner.as_deref() == Some(namespace) {
                true => 0,
                false => get_creation_time_ns(&channel.resource.metadata),
            };
            let claim = match owners.is_member(namespace) {
                true => owners
                    .check_claim(namespace, ownership, assignee, claim_time_ns)
                    .map_err(reject),
                false => self.check_former_member(namespace, ownership),
            };
            let outcome = match (self.check_access(topic, &channel.resource).and(claim), selected) {
                (Err(outcome), _) => outcome,
                (Ok(()), None) => match self.channel_usage.charge(namespace, ownership) {
                    Err(outcome) => outcome,
                    Ok(()) => {
                        selected = Some(channel);
                        continue;
                    }
                },
                (Ok(()), Some(owner)) => match get_namespace(&*owner.resource) {
                    other if other != namespace => reject(ClaimError::OwnedBy(other)),
                    _ => Outcome::reject_duplicate("Channel", get_name(&*owner.resource), name),
                },
            };
            is_suspended |=
                ownership == Ownership::Owned(namespace) && !matches!(outcome, Outcome::Pending);
            self.record_channel_outcome(&channel.resource, outcome);
        }

        let owner = match (selected, ownership) {
            (Some(channel), _) => get_namespace(&*channel.resource),
            (None, Ownership::Owned(owner)) if is_suspended => {
                self.edit_topic(topic).suspended_channels.insert(name.to_owned());
                topic_owner.as_deref().filter(|_| follows_topic).unwrap_or(owner)
            }
            (None, _) => return None,
        };
        let declared = self.edit_topic(topic);
        declared.is_transferred |=
            matches!(ownership, Ownership::Owned(previous) if previous != owner);
        if topic_owner.as_deref().is_some_and(|topic_owner| topic_owner != owner) {
            declared.channel_owners.insert(name.to_owned(), owner.to_owned());
        }
        selected
    }

    /// Checks that the namespace of `channel` owns `topic`, or is among its consumers.
    fn check_access(&self, topic: &str, channel: &Channel) -> Result<(), Outcome> {
        let (owners, namespace) = (self.owners, get_namespace(channel));
        let reference = || format!("{}/{}", channel.topic_namespace(), channel.spec.topic);
        let Some(owner) = self.find_topic_owner(topic) else {
            let is_unknown = owners.get_topic_ownership(topic) == Ownership::Unknown;
            if is_unknown && !owners.may_skip_records(namespace) {
                return Err(Outcome::Pending);
            }
            if [namespace, channel.topic_namespace()] == [owners.cluster_namespace(); 2] {
                return Ok(());
            }
            let message = format!("Topic {} is not declared; see its condition Ready", reference());
            return Err(Outcome::reject(Reason::TopicNotReady, message));
        };
        let declared = self.result.topics.get(topic);
        let rights =
            declared.map_or_else(|| owners.get_rights(topic), |declared| declared.rights.as_ref());
        if owner == namespace || rights.is_some_and(|rights| rights.lists_consumer(namespace)) {
            return Ok(());
        }
        Err(Outcome::reject(
            Reason::NotConsumer,
            format!(
                "the topic {topic} belongs to namespace {owner}, and this channel receives no \
                 messages; ask for {{namespace: {namespace}}} in spec.access.consumers of its Topic"
            ),
        ))
    }

    /// Returns the owner of `topic` in the next revision.
    pub(super) fn find_topic_owner(&self, topic: &str) -> Option<&str> {
        let rights = self.result.topics.get(topic).and_then(|topic| topic.rights.as_ref());
        match (rights, self.owners.get_topic_ownership(topic)) {
            (Some(rights), _) => Some(&rights.owner),
            (None, Ownership::Owned(owner)) => Some(owner),
            (None, _) => None,
        }
    }

    fn record_channel_outcome(&mut self, channel: &Channel, outcome: Outcome) {
        let outcome = self.finish_outcome(get_namespace(channel), outcome);
        self.result.outcomes.channels.insert(channel, outcome);
    }
}
