//! Derives the rights of dead-letter topics from those of their channels.

use std::collections::BTreeSet;

use nsq_settings::{Grantee, Rights};

use super::{DeclaredTopic, DesiredState};

type Grantees = Option<Vec<Grantee>>;

impl DesiredState {
    /// Gives each dead-letter topic to its channels' namespace, and limits it to the pods that may
    /// subscribe to all of those channels. If it has a Topic, that keeps the lists that it has, and
    /// only a topic that every member could consume is limited.
    pub fn with_dead_letter_rights(mut self) -> Self {
        let explicit_topics: BTreeSet<String> = (self.topics.iter())
            .filter(|(_, topic)| topic.settings.is_some())
            .filter(|(_, topic)| {
                topic.rights.as_ref().is_some_and(|rights| rights.consumers.is_some())
            })
            .map(|(name, _)| name.clone())
            .collect();
        // A dead-letter topic can have channels with dead-letter topics of their own.
        let mut pending = BTreeSet::from_iter(self.topics.keys().cloned());
        while let Some(source) = pending.pop_first() {
            for (name, owner, subscribers) in
                list_dead_letter_topics(&source, &self.topics[&source])
            {
                if explicit_topics.contains(&name) {
                    continue;
                }
                let topic = self.topics.entry(name.clone()).or_default();
                let rights = topic.rights.get_or_insert_with(|| Rights::with_owner(&owner));
                if topic.settings.is_none() {
                    rights.publishers = intersect(&rights.publishers, &subscribers);
                }
                let consumers = intersect(&rights.consumers, &subscribers);
                if std::mem::replace(&mut rights.consumers, consumers) != rights.consumers {
                    pending.insert(name);
                }
            }
        }
        self
    }
}

/// Returns the dead-letter topic, the owner and the subscribers of each channel that has one.
fn list_dead_letter_topics(name: &str, topic: &DeclaredTopic) -> Vec<(String, String, Grantees)> {
    let dead_letter_topics = topic.channels.iter().filter_map(|(channel, settings)| {
        let target = settings.dead_letter.as_ref()?.resolve_topic_name(name, channel);
        let rights = topic.rights.as_ref()?;
        let owner = topic.find_channel_owner(channel)?;
        let owner_pods = (rights.is_channel_private(owner))
            .then(|| vec![Grantee { namespace: owner.to_owned(), service_account: None }]);
        Some((target, owner.to_owned(), intersect(&rights.consumers, &owner_pods)))
    });
    dead_letter_topics.collect()
}

/// Returns the pods that both lists match, in a canonical order. `None` matches every member.
fn intersect(left: &Grantees, right: &Grantees) -> Grantees {
    let select_matched = |grantees: &Grantees, others: &Grantees| {
        let is_matched = |grantee: &&Grantee| {
            others.as_ref().is_none_or(|others| {
                others.iter().any(|other| {
                    other == *grantee
                        || other.service_account.is_none() && other.namespace == grantee.namespace
                })
            })
        };
        BTreeSet::from_iter(grantees.iter().flatten().filter(is_matched).cloned())
    };
    left.as_ref().or(right.as_ref())?;
    Some(Vec::from_iter(&select_matched(left, right) | &select_matched(right, left)))
}
