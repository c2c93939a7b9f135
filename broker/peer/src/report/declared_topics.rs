//! A shard does not report an unused topic that the desired state describes, so that a report costs
//! nothing for it. The receiver adds those topics.

use std::collections::HashSet;

use nsq_catalog::{DeclaredTopic, DesiredState};
use nsq_settings::{ChannelSettings, Rights};

use super::{ChannelReport, Report, TopicReport};

impl Report {
    /// Adds an empty report for each topic that `desired_state` declares and this one lacks.
    pub fn add_declared_topics(&mut self, desired_state: &DesiredState) {
        let reported: HashSet<_> = self.topics.iter().map(|topic| &topic.name).collect();
        let omitted = (desired_state.topics.iter())
            .filter(|(name, topic)| topic.settings.is_some() && !reported.contains(name))
            .map(|(name, topic)| TopicReport {
                // A hub that is about to stop has no message of it, and needs no new consumer.
                tombstoned: self.is_draining,
                ..create_topic_report(name, topic)
            });
        let mut omitted = Vec::from_iter(omitted);
        self.topics.append(&mut omitted);
        self.topics.sort_by(|left, right| left.name.cmp(&right.name));
    }

    /// Becomes `newer`, but keeps the topics that it lacks. This report's must be sorted by name.
    pub fn update_keeping_topics(&mut self, newer: Self) {
        let kept_topics = std::mem::take(&mut self.topics);
        *self = newer;
        let mut new_topics = Vec::new();
        for topic in std::mem::replace(&mut self.topics, kept_topics) {
            match self.topics.binary_search_by(|kept| kept.name.cmp(&topic.name)) {
                Ok(index) => self.topics[index] = topic,
                Err(_) => new_topics.push(topic),
            }
        }
        if !new_topics.is_empty() {
            self.topics.append(&mut new_topics);
            self.topics.sort_by(|left, right| left.name.cmp(&right.name));
        }
    }
}

fn create_topic_report(name: &str, topic: &DeclaredTopic) -> TopicReport {
    let create_channel_report = |(name, settings): (&String, &ChannelSettings)| ChannelReport {
        name: name.clone(),
        paused: settings.paused == Some(true),
        priority_depths: settings.priority.as_ref().map(|_| Default::default()),
        ..ChannelReport::default()
    };
    TopicReport {
        name: name.to_owned(),
        paused: topic.settings.as_ref().is_some_and(|settings| settings.paused == Some(true)),
        is_restricted: topic.rights.as_ref().is_some_and(Rights::is_restricted),
        channels: topic.channels.iter().map(create_channel_report).collect(),
        ..TopicReport::default()
    }
}
