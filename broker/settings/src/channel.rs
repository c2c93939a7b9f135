use nsq_protocol::name;
use serde::{Deserialize, Serialize};

use crate::syntax::START_POSITION;
use crate::{
    Condition, DeletionPolicy, Filter, InvalidSetting, Period, Pointer, Priority, RateLimit, Retry,
    parse_timestamp,
};

const MAX_ATTEMPTS_LIMIT: i32 = 65535;
const MAX_IN_FLIGHT_LIMIT: i32 = 10_000_000;
const MAX_CONDITION_COUNT: usize = 16;

/// The settings of a channel.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct ChannelSettings {
    /// If true, the channel receives messages but does not deliver them. If unset, the HTTP API can
    /// pause and unpause the channel.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub paused: Option<bool>,
    /// The effect of deleting this resource. Retain: the channel keeps its messages and receives no
    /// new ones, until it is declared again or deleted through the HTTP API. Delete: the channel
    /// and its messages are deleted.
    #[serde(default)]
    pub deletion_policy: DeletionPolicy,
    /// Delivers messages in order, with one in flight at a time: per key, or for the entire channel
    /// if set to {}.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ordering: Option<Ordering>,
    /// Moves a message to a dead-letter topic after repeated failed deliveries. Set it to {} to use
    /// the defaults.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dead_letter: Option<DeadLetter>,
    /// Delivers only the messages that match all of these conditions. The others are dropped and
    /// counted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[cfg_attr(feature = "schemars", schemars(length(max = MAX_CONDITION_COUNT)))]
    pub filter: Vec<Condition>,
    /// The position in the topic's retained messages at which a new channel starts: Beginning, or a
    /// time such as 2030-01-31T09:00:00Z. If unset, the channel starts with the next published
    /// message.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schemars", schemars(length(max = 40), pattern(START_POSITION.pattern())))]
    pub start_from: Option<String>,
    /// Delays each retry by longer than the previous one, after a timeout, a disconnect, or a REQ
    /// with a shorter delay. Set it to {} to use the defaults.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retry: Option<Retry>,
    /// Limits the rate of deliveries, to all consumers in the cluster together.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rate_limit: Option<RateLimit>,
    /// The maximum number of messages in flight, to all consumers in the cluster together.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schemars", schemars(range(min = 1, max = MAX_IN_FLIGHT_LIMIT)))]
    pub max_in_flight: Option<i32>,
    /// Delivers the messages with the highest priority first. It excludes ordering.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub priority: Option<Priority>,
}

/// The error for a channel with both `priority` and `ordering`.
pub const PRIORITY_OR_ORDERING_MESSAGE: &str =
    "set priority or ordering, not both: a priority would change the order";

const KEY_OR_SORT_BY_MESSAGE: &str = "set key or sortBy, not both";
const SORT_BY_WINDOW_MESSAGE: &str = "sortBy and window go together";

/// The order in which a channel delivers its messages.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "schemars", schemars(extend("x-kubernetes-validations" = [
    { "rule": "!(has(self.key) && has(self.sortBy))", "message": KEY_OR_SORT_BY_MESSAGE },
    { "rule": "has(self.sortBy) == has(self.window)", "message": SORT_BY_WINDOW_MESSAGE },
])))]
#[serde(rename_all = "camelCase")]
pub struct Ordering {
    /// A JSON pointer to the ordering key, such as /customer/id. Messages with different keys are
    /// delivered in parallel. Messages without the key are counted, and are ordered as if they
    /// shared one key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<Pointer>,
    /// A JSON pointer to a number or an RFC 3339 time, by which deliveries are sorted. A message
    /// without this value is delivered next, and one that arrives after the window is delivered out
    /// of order; both are counted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sort_by: Option<Pointer>,
    /// How long a message is delayed so that messages that sort before it can arrive, such as 5s.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub window: Option<Period>,
}

/// The dead-letter queue of a channel.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct DeadLetter {
    /// The number of failed deliveries after which a message is dead-lettered. If it is above 5,
    /// the attempt count that clients see is capped at 5, so that they do not discard the message.
    #[serde(default = "default_max_attempts")]
    #[cfg_attr(feature = "schemars", schemars(range(min = 1, max = MAX_ATTEMPTS_LIMIT)))]
    pub max_attempts: i32,
    /// The dead-letter topic. The default is TOPIC.CHANNEL.dead. It is created on first use.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[cfg_attr(
        feature = "schemars",
        schemars(length(min = 1, max = 64), pattern(crate::syntax::NSQ_NAME.pattern()))
    )]
    pub topic: Option<String>,
}

fn default_max_attempts() -> i32 {
    5
}

impl DeadLetter {
    /// Returns the name of the dead-letter topic for `channel` of `topic`.
    pub fn resolve_topic_name(&self, topic: &str, channel: &str) -> String {
        self.topic.clone().unwrap_or_else(|| format!("{topic}.{channel}.dead"))
    }
}

impl ChannelSettings {
    /// Returns the first invalid setting as an error. `topic` and `channel` are the NSQ names, not
    /// the resource names.
    pub fn validate(&self, topic: &str, channel: &str) -> Result<(), InvalidSetting> {
        if let Some(Ordering { key, sort_by, window }) = &self.ordering {
            InvalidSetting::require(
                key.is_none() || sort_by.is_none(),
                "ordering",
                KEY_OR_SORT_BY_MESSAGE,
            )?;
            InvalidSetting::require(
                sort_by.is_some() == window.is_some(),
                "ordering",
                SORT_BY_WINDOW_MESSAGE,
            )?;
            key.iter().try_for_each(|key| key.validate("ordering.key"))?;
            sort_by.iter().try_for_each(|sort_by| sort_by.validate("ordering.sortBy"))?;
            window.iter().try_for_each(|window| window.validate("ordering.window"))?;
        }
        if let Some(dead_letter) = &self.dead_letter {
            InvalidSetting::require_positive(
                MAX_ATTEMPTS_LIMIT,
                dead_letter.max_attempts,
                "deadLetter.maxAttempts",
            )?;
            let target = dead_letter.resolve_topic_name(topic, channel);
            let cause = format!(
                "{target:?} is not a valid name for a durable topic: expected up to 64 letters, digits, '.', '_' and '-'"
            );
            InvalidSetting::require(
                name::is_valid(&target) && !name::is_ephemeral(&target),
                "deadLetter.topic",
                &cause,
            )?;
            let cause = format!(
                "the channel would get its own dead letters, since {topic} is its topic; name another topic, or omit the field"
            );
            InvalidSetting::require(target != topic, "deadLetter.topic", &cause)?;
        }
        if let Some(start) = &self.start_from {
            let is_valid = START_POSITION.matches(start) && parse_timestamp(start).is_ok();
            is_valid.ok_or_else(|| {
                InvalidSetting::new("startFrom", START_POSITION.format_error(&**start))
            })?;
        }
        self.retry.iter().try_for_each(Retry::validate)?;
        self.rate_limit.iter().try_for_each(RateLimit::validate)?;
        if let Some(count) = self.max_in_flight {
            InvalidSetting::require_positive(MAX_IN_FLIGHT_LIMIT, count, "maxInFlight")?;
        }
        if let Some(Priority { key }) = &self.priority {
            let is_unordered = self.ordering.is_none();
            InvalidSetting::require(is_unordered, "priority", PRIORITY_OR_ORDERING_MESSAGE)?;
            key.validate("priority.key")?;
        }
        InvalidSetting::require_at_most(
            MAX_CONDITION_COUNT,
            self.filter.len(),
            "filter",
            "conditions",
        )?;
        self.filter
            .iter()
            .enumerate()
            .try_for_each(|(index, condition)| condition.validate(index))?;
        Filter::new(&self.filter).map(drop)
    }

    /// Whether the topic needs a home hub, through which all of its messages pass.
    pub fn requires_home_hub(&self) -> bool {
        self.ordering.is_some()
            || self.rate_limit.is_some()
            || self.max_in_flight.is_some()
            || self.priority.is_some()
    }
}
