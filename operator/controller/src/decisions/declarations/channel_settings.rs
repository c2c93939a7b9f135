//! Validates the settings of a Channel that owns its name, and declares them.

use nsq_api::{Channel, READY_CONDITION};
use nsq_settings::{ChannelSettings, DeletionPolicy};

use super::Compiler;
use crate::decisions::conditions::{Reason, find_condition};
use crate::decisions::name_owners::{ClaimError, Ownership};
use crate::decisions::outcome::Outcome;
use crate::decisions::resource_set::{BoundChannel, get_namespace};

/// Compiling one can take milliseconds, during which other members' changes wait.
const MAX_REGEXES_PER_MEMBER: usize = 32;

impl<'a> Compiler<'a> {
    /// Declares the settings of `channel`, or if they are rejected, those that it had before.
    pub(super) fn declare_channel_settings(
        &mut self,
        topic: &str,
        channel: &'a BoundChannel,
    ) -> Outcome {
        let (owners, resource) = (self.owners, &*channel.resource);
        let (name, namespace) = (resource.channel_name(), get_namespace(resource));
        let stored = owners.get_stored_topic(topic).and_then(|stored| stored.channels.get(name));
        let mut settings = resource.spec.settings.clone();
        let is_member = owners.is_member(namespace);
        let result = match resource.decode_error() {
            Some(error) => Err(Outcome::reject_undecodable(error)),
            None if !is_member && owners.has_history() => Err(self.reject_non_member(namespace)),
            None if stored == Some(&settings) => Ok(()),
            None => self.validate(topic, resource).and_then(|()| self.check_home(topic, channel)),
        };
        let rights = self.result.topics.get(topic).and_then(|topic| topic.rights.as_ref());
        let result = result
            .and_then(|()| self.capacity.reserve_channel(namespace, stored, &settings, rights));
        let result = result.and_then(|()| self.claim_dead_letter_topic(topic, resource, &settings));
        if let Err(outcome) = &result {
            let may_be_declared = !owners.has_history()
                && owners.get_channel_ownership(topic, name) != Ownership::Free
                && !matches!(outcome, Outcome::Pending);
            settings = match stored {
                Some(stored) => stored.clone(),
                None if may_be_declared => {
                    ChannelSettings { paused: Some(true), ..Default::default() }
                }
                None => {
                    self.edit_topic(topic).channel_owners.remove(name);
                    return outcome.clone();
                }
            };
            if let Err(Outcome::Rejected(_)) =
                self.claim_dead_letter_topic(topic, resource, &settings)
            {
                settings.dead_letter = None;
            }
        }
        if !is_member || resource.decode_error().is_some() {
            settings.deletion_policy = DeletionPolicy::Retain;
        }
        self.edit_topic(topic).channels.insert(name.to_owned(), settings);
        result.err().unwrap_or(Outcome::Declared)
    }

    fn validate(&mut self, topic: &str, channel: &'a Channel) -> Result<(), Outcome> {
        let (namespace, settings) = (get_namespace(channel), &channel.spec.settings);
        let regex_count =
            settings.filter.iter().filter(|condition| condition.matches.is_some()).count();
        if regex_count > 0 && namespace != self.owners.cluster_namespace() {
            if let Some(message) = find_reported_filter_error(channel) {
                return Err(Outcome::reject(Reason::InvalidSpec, message.to_owned()));
            }
            let compiled_count = self.regex_counts.entry(namespace).or_default();
            if *compiled_count >= MAX_REGEXES_PER_MEMBER {
                return Err(Outcome::Pending);
            }
            *compiled_count += regex_count;
        }
        (settings.validate(topic, channel.channel_name()))
            .map_err(|error| Outcome::reject(Reason::InvalidSpec, format!("spec.{error}")))
    }

    /// A home hub changes the routing of the whole topic, so only the topic's owner can cause one.
    fn check_home(&self, topic: &str, channel: &BoundChannel) -> Result<(), Outcome> {
        let owner = self
            .find_topic_owner(topic)
            .filter(|owner| *owner != get_namespace(&*channel.resource));
        let Some(owner) = owner.filter(|_| channel.resource.spec.settings.requires_home_hub())
        else {
            return Ok(());
        };
        let home = self.result.homes.get(topic).copied().unwrap_or_default();
        let has_home = match self.owners.get_stored_topic(topic) {
            Some(stored) => stored.home.is_some(),
            None => home.current.is_some(),
        };
        let settings = self.result.topics.get(topic).and_then(|topic| topic.settings.as_ref());
        if has_home
            || home.requested_hub.is_some()
            || settings.is_some_and(|settings| settings.requires_home_hub())
        {
            return Ok(());
        }
        Err(Outcome::reject(
            Reason::HomeHubRequired,
            format!(
                "ordering, rateLimit, maxInFlight and priority route all of the topic {topic} \
                 through one hub; ask namespace {owner} to allow that by setting spec.homeHub of \
                 its Topic"
            ),
        ))
    }

    /// Gives the dead-letter topic in `settings`, if any, to the namespace of `channel`.
    fn claim_dead_letter_topic(
        &mut self,
        topic: &str,
        channel: &'a Channel,
        settings: &ChannelSettings,
    ) -> Result<(), Outcome> {
        let Some(dead_letter) = &settings.dead_letter else { return Ok(()) };
        let (owners, namespace) = (self.owners, get_namespace(channel));
        let name = dead_letter.resolve_topic_name(topic, channel.channel_name());
        let reject = |error| Outcome::from_claim_error(error, namespace, "deadLetter.topic", &name);
        let rights = self.result.topics.get(&name).and_then(|topic| topic.rights.as_ref());
        let owner =
            rights.map(|rights| &*rights.owner).or(self.dead_letter_owners.get(&name).copied());
        if let Some(owner) = owner {
            return if owner == namespace {
                Ok(())
            } else {
                Err(reject(ClaimError::OwnedBy(owner)))
            };
        }
        let ownership = owners.get_topic_ownership(&name);
        // A channel's default dead-letter topic is transferred with the channel.
        let follows_channel = dead_letter.topic.is_none()
            && matches!(ownership, Ownership::Owned(_))
            && ownership == owners.get_channel_ownership(topic, channel.channel_name());
        let assignee = owners.get_assignee(&name).or(follows_channel.then_some(namespace));
        if let Some(assignee) = assignee.filter(|assignee| *assignee != namespace) {
            return Err(reject(ClaimError::AssignedTo(assignee)));
        }
        // The Channel's creation time would let an old one adopt any topic that was created since.
        owners.check_claim(namespace, ownership, assignee, self.now_ns).map_err(reject)?;
        if matches!(ownership, Ownership::Owned(owner) if owner != namespace) {
            self.result.topics.entry(name.clone()).or_default().is_transferred = true;
        }
        self.dead_letter_owners.insert(name, namespace);
        Ok(())
    }
}

/// Returns the error that the status reports for the current filter, so that an invalid regular
/// expression is not compiled in every reconcile.
fn find_reported_filter_error(channel: &Channel) -> Option<&str> {
    let condition = find_condition(&channel.status.as_ref()?.sync.conditions, READY_CONDITION)?;
    let is_current = condition.observed_generation == channel.metadata.generation;
    (is_current && condition.message.starts_with("spec.filter")).then_some(&condition.message)
}
