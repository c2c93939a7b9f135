use serde::{Deserialize, Serialize};

use crate::{Acks, DeletionPolicy, InvalidSetting, Period, Pointer, Size};

/// The settings of a topic.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct TopicSettings {
    /// When a publish is acknowledged. If unset, the cluster's defaultAcks applies. Hub: after every
    /// in-sync hub has flushed the message to disk. Replicated: after in-sync hubs on two nodes have
    /// written it, or else as Hub. Fsync: after the receiving broker has flushed it to disk. Local:
    /// after that broker has written it to its log. With Hub and Replicated, a publish waits for a
    /// failover, and is rejected if no hub becomes reachable.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub acks: Option<Acks>,
    /// If true, the topic accepts messages but does not pass them to its channels. If unset, the
    /// HTTP API can pause and unpause the topic.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub paused: Option<bool>,
    /// The effect of deleting this resource. Retain: the topic and its messages are kept. Delete:
    /// the topic, its channels and all their messages are deleted.
    #[serde(default)]
    pub deletion_policy: DeletionPolicy,
    /// Retains messages after they are finished, so that channels can be rewound.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retention: Option<Retention>,
    /// Drops a message whose key was already published within the window. Its publish is still
    /// acknowledged.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deduplicate: Option<Deduplicate>,
    /// Limits the backlog of each of the topic's channels, on each broker.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub limits: Option<Limits>,
}

const MAX_KEYS_LIMIT: i32 = 50_000_000;
const AGE_OR_SIZE_MESSAGE: &str = "set maxAge, maxSize or both";

#[cfg(feature = "schemars")]
fn build_age_or_size_rule() -> serde_json::Value {
    serde_json::json!([{ "rule": "has(self.maxAge) || has(self.maxSize)", "message": AGE_OR_SIZE_MESSAGE }])
}

/// The limits on a topic's retained messages.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "schemars", schemars(extend("x-kubernetes-validations" = build_age_or_size_rule())))]
#[serde(rename_all = "camelCase")]
pub struct Retention {
    /// How long a message is retained after it is published, such as 24h or 7d.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_age: Option<Period>,
    /// The maximum size of the retained messages on each hub, such as 10Gi. Retained messages are
    /// also deleted when a disk is nearly full.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_size: Option<Size>,
}

/// The deduplication of a topic's messages by key.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct Deduplicate {
    /// A JSON pointer to the deduplication key, such as /orderId. A message without the key is
    /// delivered and counted.
    pub key: Pointer,
    /// How long a key is stored after its first message, such as 10m.
    pub window: Period,
    /// The maximum number of stored keys. Each uses 45 to 110 bytes of a hub's memory. Above this
    /// number, the oldest keys are evicted before their window ends, and are counted.
    #[serde(default = "default_max_keys")]
    #[cfg_attr(feature = "schemars", schemars(range(min = 1, max = MAX_KEYS_LIMIT)))]
    pub max_keys: i32,
}

fn default_max_keys() -> i32 {
    1_000_000
}

/// The limits on the backlog of each channel.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "schemars", schemars(extend("x-kubernetes-validations" = build_age_or_size_rule())))]
#[serde(rename_all = "camelCase")]
pub struct Limits {
    /// The topic is full while a deliverable message has been queued for longer than this, such as 1h.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_age: Option<Period>,
    /// The topic is full while one channel's backlog has reached this size, such as 1Gi.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_size: Option<Size>,
    /// The behavior of a full topic. Refuse: publishes fail until consumers reduce the backlog.
    /// DropOldest: the oldest messages are dropped and counted.
    #[serde(default)]
    pub when_full: WhenFull,
}

/// The behavior of a topic that has reached its limits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
pub enum WhenFull {
    #[default]
    Refuse,
    DropOldest,
}

impl TopicSettings {
    /// Returns the first invalid setting as an error.
    pub fn validate(&self) -> Result<(), InvalidSetting> {
        if let Some(Retention { max_age, max_size }) = &self.retention {
            InvalidSetting::require(
                max_age.is_some() || max_size.is_some(),
                "retention",
                AGE_OR_SIZE_MESSAGE,
            )?;
            max_age.iter().try_for_each(|age| age.validate("retention.maxAge"))?;
        }
        if let Some(Limits { max_age, max_size, .. }) = &self.limits {
            InvalidSetting::require(
                max_age.is_some() || max_size.is_some(),
                "limits",
                AGE_OR_SIZE_MESSAGE,
            )?;
            max_age.iter().try_for_each(|age| age.validate("limits.maxAge"))?;
        }
        let Some(Deduplicate { key, window, max_keys }) = &self.deduplicate else { return Ok(()) };
        key.validate("deduplicate.key")?;
        window.validate("deduplicate.window")?;
        InvalidSetting::require_positive(MAX_KEYS_LIMIT, *max_keys, "deduplicate.maxKeys")
    }

    /// Whether the topic needs a home hub, through which all of its messages pass.
    pub fn requires_home_hub(&self) -> bool {
        self.deduplicate.is_some()
    }
}
