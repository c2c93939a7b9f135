//! One result of a diagnosis. It is serialized as the JSON of `/findings` and of `nsqctl doctor`.

use nsq_peer::Nanos;
use serde::{Deserialize, Serialize};

/// The kind of a finding. Variant names are printed, and are the reasons of Events.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub enum FindingCode {
    BrokerUnhealthy,
    BrokerUnreachable,
    ChannelOrphaned,
    ChannelPaused,
    ConsumerHung,
    ConsumersFailing,
    ConsumersNotReady,
    ConsumersSlow,
    DeadLetters,
    DiskFilling,
    DiskFull,
    HandoffStalled,
    InFlightLimited,
    KeyBlocked,
    LabelAsAnnotation,
    LabelMisspelled,
    LeaderPending,
    LocalAcks,
    MessagesDeferred,
    NoBroker,
    NoChannel,
    NoConsumer,
    NoDiscovery,
    NoHub,
    NoLeader,
    NoOperator,
    NoQuorum,
    NoSidecar,
    NoTopic,
    NotReady,
    PodsRejected,
    QuotaExceeded,
    RateLimited,
    RecordsLost,
    ReplicaFailed,
    ShardsUnknown,
    SidecarDown,
    TopicFull,
    TopicPaused,
    UnderReplicated,
    VolumeUnbound,
    /// A code of a newer release.
    #[serde(other)]
    Unknown,
}

/// How urgent a finding is. The most urgent sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// Messages are rejected, or nothing delivers them.
    Error,
    /// Messages are late or at risk.
    Warning,
    /// A reason for waiting that is not a fault.
    Note,
}

/// What a finding is about. The default is the whole cluster.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub struct Subject {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub topic: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub channel: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub broker: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shard: Option<u32>,
}

/// A problem or a note, with its fix. Its texts can contain users' text, including control characters.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Finding {
    pub code: FindingCode,
    pub severity: Severity,
    #[serde(flatten)]
    pub subject: Subject,
    /// When it began, or else when it was first observed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<Nanos>,
    /// A sentence that names the subject, without a capital or a period.
    pub problem: String,
    pub fix: String,
    /// The shell command that `fix` refers to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
}

impl FindingCode {
    fn default_severity(self) -> Severity {
        use FindingCode::*;
        match self {
            BrokerUnhealthy | DiskFull | NoBroker | NoConsumer | NoDiscovery | NoHub | NoLeader
            | NoQuorum | NoTopic | PodsRejected | QuotaExceeded | RecordsLost | TopicFull => {
                Severity::Error
            }
            InFlightLimited | LocalAcks | MessagesDeferred | RateLimited => Severity::Note,
            _ => Severity::Warning,
        }
    }
}

impl Subject {
    /// Returns the subject for the topic `name`, or for its `channel`.
    pub fn from_queue(name: &str, channel: Option<&str>) -> Self {
        Self {
            topic: Some(name.to_owned()),
            channel: channel.map(str::to_owned),
            ..Self::default()
        }
    }

    pub(crate) fn from_broker(name: &str) -> Self {
        Self { broker: Some(name.to_owned()), ..Self::default() }
    }
}

impl Finding {
    /// Creates a finding on the whole cluster, with the usual severity of `code`.
    pub fn new(code: FindingCode, problem: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            code,
            severity: code.default_severity(),
            subject: Subject::default(),
            since: None,
            problem: problem.into(),
            fix: fix.into(),
            command: None,
        }
    }

    /// Whether it is more than a note.
    pub fn is_problem(&self) -> bool {
        self.severity != Severity::Note
    }

    pub(crate) fn with_subject(self, subject: Subject) -> Self {
        Self { subject, ..self }
    }

    pub(crate) fn with_since(self, since: Option<Nanos>) -> Self {
        Self { since, ..self }
    }

    pub(crate) fn with_command(self, command: Option<String>) -> Self {
        Self { command, ..self }
    }

    /// Makes it a note if `is_note`.
    pub(crate) fn demote_if(self, is_note: bool) -> Self {
        Self { severity: if is_note { Severity::Note } else { self.severity }, ..self }
    }
}
