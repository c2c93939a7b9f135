//! Finds channels that are orphaned, paused, without consumers or blocked by one message, and their
//! deferred messages and dead letters.

use nsq_protocol::MessageId;
use nsq_settings::ChannelSettings;

use super::Context;
use crate::command::build_nsqctl_command;
use crate::summary::ChannelSummary;
use crate::text::format_backlog;
use crate::{Finding, FindingCode, SECOND, Subject, format_count, format_duration, format_time};

/// A key that is blocked for less than this, as by one short retry, is only a note.
const MIN_KEY_BLOCK_DURATION: u64 = 10 * SECOND;

/// The inputs of the rules on one channel.
pub(super) struct ChannelContext<'a> {
    pub context: Context<'a>,
    pub topic: &'a str,
    pub name: &'a str,
    pub channel: &'a ChannelSummary<'a>,
    pub settings: Option<&'a ChannelSettings>,
}

impl<'a> ChannelContext<'a> {
    /// Creates the context of the channel `name` of `topic`.
    pub fn new(
        context: Context<'a>,
        (topic, name): (&'a str, &'a str),
        channel: &'a ChannelSummary<'a>,
    ) -> Self {
        let declared = context.state.desired_state.topics.get(topic);
        let settings = declared.and_then(|topic| topic.channels.get(name));
        Self { context, topic, name, channel, settings }
    }

    /// Returns the findings on the channel. At most one of them is about its consumers.
    pub fn collect_findings(&self) -> impl Iterator<Item = Finding> {
        let (reason, blocked_key) = match self.describe_suspension() {
            Some(suspension) => (Some(suspension), None),
            None => {
                let blocked_key = self.describe_blocked_key();
                let is_blocked = blocked_key.as_ref().is_some_and(Finding::is_problem);
                (self.describe_consumers(is_blocked), blocked_key)
            }
        };
        let findings =
            [reason, blocked_key, self.describe_deferred(), self.describe_dead_letters()];
        findings.into_iter().flatten().map(|finding| finding.with_subject(self.to_subject()))
    }

    /// Returns the name of the dead-letter topic, if it has messages of this channel.
    pub fn find_used_dead_letter_topic(&self) -> Option<String> {
        let dead_letter = self.settings?.dead_letter.as_ref()?;
        (self.channel.dead_letters > 0)
            .then(|| dead_letter.resolve_topic_name(self.topic, self.name))
    }

    /// Returns the subject of the channel's findings.
    pub fn to_subject(&self) -> Subject {
        Subject::from_queue(self.topic, Some(self.name))
    }

    /// Formats a problem from the channel's name, its `condition` and its backlog.
    pub fn format_problem(&self, condition: &str) -> String {
        let Self { topic, name, channel, context, .. } = self;
        let backlog = format_backlog(channel.count_unfinished(), channel.oldest, context.state.now);
        format!("the channel {topic}/{name} {condition}, and holds {backlog}")
    }

    /// Builds an `nsqctl` command on the channel.
    pub fn build_command(&self, words: &[&str]) -> Option<String> {
        build_nsqctl_command(words, &[self.topic, self.name])
    }

    fn describe_suspension(&self) -> Option<Finding> {
        if self.channel.is_orphaned {
            let problem =
                self.format_problem("receives no new messages because its Channel was deleted");
            let fix = "Declare the Channel again, or delete the channel with its messages.";
            let finding = Finding::new(FindingCode::ChannelOrphaned, problem, fix);
            return Some(finding.with_command(self.build_command(&["delete"])));
        }
        self.channel.is_paused.then(|| {
            let (problem, names) = (self.format_problem("is paused"), [self.topic, self.name]);
            let setting = self.settings.and_then(|settings| settings.paused);
            describe_pause(FindingCode::ChannelPaused, problem, &names, setting)
        })
    }

    fn describe_blocked_key(&self) -> Option<Finding> {
        let Self { topic, name, context, .. } = self;
        let (blocked, now) = (self.channel.blocked_key?, context.state.now);
        let id = MessageId(blocked.message_id).to_string();
        let subject = match &blocked.key {
            Some(key) if context.scope.includes_keys => format!("the key {key:?} of the channel"),
            Some(_) => "a key of the channel".to_owned(),
            None => "the ordered channel".to_owned(),
        };
        let mut problem = format!(
            "{subject} {topic}/{name} is blocked by the message {id}, which is {} old and has had \
             {}, with {} behind it",
            format_duration(now.saturating_sub(blocked.timestamp)),
            format_count(blocked.attempts.into(), "failed attempt"),
            format_count(blocked.waiting_count, "message"),
        );
        if let Some(due_time) = blocked.due_time {
            problem += &format!("; its next attempt is at {}", format_time(due_time));
        }
        if blocked.other_key_count > 0 {
            problem += &format!("; also blocked: {}", format_count(blocked.other_key_count, "key"));
        }
        let (action, outcome) =
            match self.settings.is_some_and(|settings| settings.dead_letter.is_some()) {
                true => ("dead-letter", "move it to the dead-letter topic"),
                false => ("delete", "delete it, which cannot be undone"),
            };
        let fix = format!(
            "Read it with nsqctl peek, and fix its consumer. To unblock the others now, {outcome}."
        );
        let duration = blocked.due_time.unwrap_or(now).max(now).saturating_sub(blocked.since);
        let finding = Finding::new(FindingCode::KeyBlocked, problem, fix)
            .with_since(Some(blocked.since))
            .with_command(self.build_command(&["message", action, "--id", &id]));
        Some(finding.demote_if(duration < MIN_KEY_BLOCK_DURATION))
    }

    fn describe_deferred(&self) -> Option<Finding> {
        let Self { topic, name, channel, .. } = self;
        let next_due_time = format_time(channel.next_due_time?);
        let problem = format!(
            "the channel {topic}/{name} defers {} for a publish delay, a REQ or its retry setting; \
             the next is due at {next_due_time}",
            format_count(channel.deferred, "message"),
        );
        let fix = "None is needed. Each is delivered when it is due.";
        Some(Finding::new(FindingCode::MessagesDeferred, problem, fix))
    }

    fn describe_dead_letters(&self) -> Option<Finding> {
        let (Self { topic, name, channel, .. }, target) =
            (self, self.find_used_dead_letter_topic()?);
        let count = format_count(channel.dead_letters, "dead letter");
        let problem = format!("the channel {topic}/{name} has {count} in {target}");
        let fix = "Read them with nsqctl peek, fix their cause, and return them to the channel.";
        let finding = Finding::new(FindingCode::DeadLetters, problem, fix);
        Some(finding.with_command(self.build_command(&["redrive"])))
    }
}

/// Describes the pause of the topic or channel `names`, whose resource has `setting` as `spec.paused`.
pub(super) fn describe_pause(
    code: FindingCode,
    problem: String,
    names: &[&str],
    setting: Option<bool>,
) -> Finding {
    match setting {
        Some(_) => Finding::new(code, problem, "Set spec.paused of its resource to false."),
        None => Finding::new(code, problem, "Unpause it.")
            .with_command(build_nsqctl_command(&["unpause"], names)),
    }
}
