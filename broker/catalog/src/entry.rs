use std::sync::Arc;

use nsq_settings::{Acks, ChannelSettings, DeletionPolicy, Rights, TopicSettings, is_default};
use serde::{Deserialize, Serialize};

use crate::Home;
use crate::ownership::Ownership;
use crate::versioned::Versioned;

/// The creation time of a topic whose directory has not been read yet. It precedes any deletion, so
/// that a stored tombstone takes precedence.
pub const UNKNOWN_CREATION_TIME: u64 = 1;

/// The metadata of one topic or channel. Every field is monotonic, so a merge takes the maximum.
///
/// Times are nanoseconds since the Unix epoch, and 0 precedes every event. A change gets a
/// timestamp later than everything that it overrides, so clock skew cannot make it ineffective.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default)]
pub struct CatalogEntry {
    #[serde(rename = "created")]
    creation_time: u64,
    /// The earliest creation since the last deletion, or 0 if that is `creation_time`.
    #[serde(rename = "firstCreated", skip_serializing_if = "is_default")]
    first_creation_time: u64,
    #[serde(rename = "deleted", skip_serializing_if = "is_default")]
    deletion_time: u64,
    #[serde(rename = "emptied", skip_serializing_if = "is_default")]
    empty_time: u64,
    /// The last pause or unpause through the HTTP API, versioned by time.
    #[serde(rename = "paused", skip_serializing_if = "is_default")]
    is_paused: Versioned<bool>,
    /// Versioned by revision.
    #[serde(rename = "declared", skip_serializing_if = "is_default")]
    declaration: Versioned<Declaration>,
    /// A topic's home hub, versioned by revision.
    #[serde(rename = "home", skip_serializing_if = "is_default")]
    home: Versioned<Option<Home>>,
    /// The target time of a channel's last rewind, versioned by the time of the request.
    #[serde(rename = "rewound", skip_serializing_if = "is_default")]
    rewind_target: Versioned<u64>,
    /// Versioned by the revision that reserved it, plus 1 once it is released. It outlives the
    /// declaration, as retained messages do.
    #[serde(skip_serializing_if = "is_default")]
    ownership: Versioned<Option<Box<Ownership>>>,
    /// The namespace of the client that created it, versioned by the preceding deletion's time.
    #[serde(skip_serializing_if = "is_default")]
    creator: Versioned<Option<Box<str>>>,
}

/// What a Topic or Channel resource declares for an entry.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub enum Declaration {
    /// No resource declares the entry.
    #[default]
    None,
    /// The channel's resource was deleted, and its messages were retained.
    Orphaned,
    /// The settings of a Topic resource.
    Topic(#[serde(with = "crate::settings_encoding")] Box<TopicSettings>),
    /// The settings of a Channel resource.
    Channel(
        #[serde(deserialize_with = "crate::settings_encoding::deserialize_shared")]
        Arc<ChannelSettings>,
    ),
}

/// A request to deliver a topic's retained messages to a channel again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rewind {
    /// When the rewind was requested.
    pub request_time: u64,
    /// The timestamp from which messages are delivered again.
    pub target_time: u64,
}

/// Returns `now`, raised if necessary to be later than `previous_time`.
fn advance_past(now: u64, previous_time: u64) -> u64 {
    now.max(previous_time.saturating_add(1))
}

impl CatalogEntry {
    /// Creates an entry that records only a creation at `creation_time`.
    pub fn with_creation_time(creation_time: u64) -> Self {
        Self { creation_time, ..Self::default() }
    }

    /// When the topic or channel was last created.
    pub fn creation_time(&self) -> u64 {
        self.creation_time
    }

    /// Whether the topic or channel is declared, or was created after its last deletion.
    pub fn exists(&self) -> bool {
        self.creation_time > self.deletion_time || self.is_declared()
    }

    /// Whether a Topic or Channel resource declares it.
    pub fn is_declared(&self) -> bool {
        self.deletion_policy().is_some()
    }

    /// When it was last emptied or deleted. Messages with an earlier timestamp are discarded.
    pub fn cutoff_time(&self) -> u64 {
        self.empty_time.max(self.deletion_time)
    }

    /// Whether it is paused. A resource's `paused` field overrides the HTTP API.
    pub fn is_paused(&self) -> bool {
        let Versioned { version: pause_time, value: is_paused } = self.is_paused;
        self.declared_pause().unwrap_or(is_paused && pause_time > self.deletion_time)
    }

    /// Whether it is a channel that retains its messages after the deletion of its resource.
    pub fn is_orphaned(&self) -> bool {
        self.declaration.value == Declaration::Orphaned
            && self.declaration.version > self.deletion_time
    }

    /// Whether it is declared, and has no state that a report shows and the desired state lacks.
    pub(crate) fn is_described_by_declaration(&self) -> bool {
        self.is_declared()
            && (self.declared_pause().is_some() || !self.is_paused())
            && self.home().is_none_or(|home| home.moving_from.is_none())
    }

    /// The settings that a Topic resource declares.
    pub fn topic_settings(&self) -> Option<&TopicSettings> {
        match &self.declaration.value {
            Declaration::Topic(settings) => Some(settings),
            _ => None,
        }
    }

    /// The settings that a Channel resource declares.
    pub fn channel_settings(&self) -> Option<&ChannelSettings> {
        match &self.declaration.value {
            Declaration::Channel(settings) => Some(settings),
            _ => None,
        }
    }

    /// The topic's home hub, if it has one.
    pub fn home(&self) -> Option<Home> {
        self.home.value
    }

    /// The owner and the access lists, until the entry is deleted while no resource declares them.
    /// A channel has them only if it belongs to another namespace than its topic.
    pub fn rights(&self) -> Option<&Rights> {
        self.ownership.value.as_ref()?.get_rights(self.deletion_time)
    }

    /// Whether the current desired state has its rights, as it does for a dead-letter topic.
    pub fn is_reserved(&self) -> bool {
        self.ownership.value.as_ref().is_some_and(|ownership| ownership.is_reserved())
    }

    /// The channel's last rewind, unless the channel has been emptied or deleted since.
    pub fn last_rewind(&self) -> Option<Rewind> {
        let Versioned { version: request_time, value: target_time } = self.rewind_target;
        (request_time > self.cutoff_time()).then_some(Rewind { request_time, target_time })
    }

    /// Whether it is declared, or is the orphaned channel of a deleted resource.
    pub(crate) fn was_declared(&self) -> bool {
        self.is_declared() || self.is_orphaned()
    }

    /// The newest revision of the desired state that has changed it.
    pub(crate) fn find_last_revision(&self) -> u64 {
        let reservation = if self.is_reserved() { self.ownership.version } else { 0 };
        self.declaration.version.max(self.home.version).max(reservation)
    }

    /// Whether it is declared, or is the dead-letter topic of a declared channel.
    pub(crate) fn is_in_desired_state(&self) -> bool {
        self.is_declared() || self.is_reserved()
    }

    /// Whether it has an owner, although the desired state no longer has it.
    pub(crate) fn is_retained(&self) -> bool {
        !self.is_in_desired_state() && (self.rights().is_some() || self.is_orphaned())
    }

    /// Whether the entry only records a deletion.
    pub(crate) fn is_tombstone(&self) -> bool {
        self.deletion_time > 0 && !self.exists()
    }

    /// The namespace of the client that has created it since its last deletion.
    pub(crate) fn creator(&self) -> Option<&str> {
        self.creator.value.as_deref().filter(|_| self.creator.version >= self.deletion_time)
    }

    /// Records the namespace of the client that creates it.
    pub(crate) fn set_creator(&mut self, namespace: &str) {
        self.creator = Versioned { version: self.deletion_time, value: Some(namespace.into()) };
    }

    /// When it was first created since its last deletion. Unlike [`Self::creation_time`], a broker
    /// that creates it again cannot raise this time.
    pub(crate) fn find_first_creation_time(&self) -> Option<u64> {
        let times = [self.first_creation_time, self.creation_time];
        times.into_iter().find(|time| *time > self.deletion_time)
    }

    /// Whether it has no state to keep, and had none after `cutoff_time`.
    pub(crate) fn is_expired(&self, cutoff_time: u64) -> bool {
        !(self.exists() || self.is_reserved() || self.home().is_some())
            && self.last_admin_time().max(self.ownership.version) <= cutoff_time
    }

    /// When it was last deleted, emptied, paused or unpaused.
    fn last_admin_time(&self) -> u64 {
        self.cutoff_time().max(self.is_paused.version)
    }

    /// Returns the entry without its creation time, so that merging it creates nothing, or `None`
    /// if no other field is set.
    pub(crate) fn to_admin_changes(&self) -> Option<Self> {
        Some(Self {
            creation_time: 0,
            first_creation_time: 0,
            creator: Versioned::default(),
            ..self.clone()
        })
        .filter(|entry| *entry != Self::default())
    }

    /// The `paused` field of the resource, if it is set.
    pub(crate) fn declared_pause(&self) -> Option<bool> {
        match &self.declaration.value {
            Declaration::Topic(settings) => settings.paused,
            Declaration::Channel(settings) => settings.paused,
            Declaration::None | Declaration::Orphaned => None,
        }
    }

    /// The deletion policy of the resource, if there is a resource.
    pub(crate) fn deletion_policy(&self) -> Option<DeletionPolicy> {
        match &self.declaration.value {
            Declaration::Topic(settings) => Some(settings.deletion_policy),
            Declaration::Channel(settings) => Some(settings.deletion_policy),
            Declaration::None | Declaration::Orphaned => None,
        }
    }

    /// Takes the maximum of each field, and the minimum of the first creation times.
    pub(crate) fn merge(&mut self, other: Self) {
        let creation_times =
            [&*self, &other].map(|entry| [entry.first_creation_time, entry.creation_time]);
        self.creation_time = self.creation_time.max(other.creation_time);
        self.deletion_time = self.deletion_time.max(other.deletion_time);
        self.first_creation_time = (creation_times.into_iter().flatten())
            .filter(|time| *time > self.deletion_time.max(UNKNOWN_CREATION_TIME))
            .filter(|time| *time < self.creation_time)
            .min()
            .unwrap_or(0);
        self.empty_time = self.empty_time.max(other.empty_time);
        self.is_paused.merge(other.is_paused);
        // Release 0.1.0 relays `Replicated` as `Hub`, with the same version.
        self.declaration.merge_with_priority(other.declaration, |declaration| {
            matches!(declaration, Declaration::Topic(settings) if settings.acks == Some(Acks::Replicated))
        });
        self.home.merge(other.home);
        self.rewind_target.merge(other.rewind_target);
        self.ownership.merge(other.ownership);
        self.creator.merge(other.creator);
    }

    /// Returns the creation time to merge for a creation at `time` that a sidecar reports, which is
    /// at most `max_time` or just after the last deletion. Returns `None` if it is to be ignored.
    pub(crate) fn limit_creation_time(&self, time: u64, max_time: u64) -> Option<u64> {
        if self.exists() {
            Some(time).filter(|time| *time > self.creation_time && *time <= max_time)
        } else {
            let limit = advance_past(max_time, self.deletion_time);
            (time > self.deletion_time).then_some(time.min(limit))
        }
    }

    /// Records a creation, unless there has been one since the last deletion.
    pub(crate) fn create(&mut self, now: u64) {
        if self.creation_time <= self.deletion_time {
            self.creation_time = advance_past(now, self.deletion_time);
        }
    }

    /// Records a deletion that overrides every earlier change.
    pub(crate) fn delete(&mut self, now: u64) {
        let overridden_times = [
            self.creation_time,
            self.last_admin_time(),
            self.declaration.version,
            self.rewind_target.version,
        ];
        self.deletion_time = overridden_times.into_iter().fold(now, advance_past);
        self.first_creation_time = 0;
    }

    /// Records that the messages published before `now` are discarded.
    pub(crate) fn empty(&mut self, now: u64) {
        self.empty_time = advance_past(now, self.cutoff_time().max(self.rewind_target.version));
    }

    /// Records a rewind to `target_time`.
    pub(crate) fn rewind(&mut self, target_time: u64, now: u64) {
        let version = advance_past(now, self.cutoff_time().max(self.rewind_target.version));
        self.rewind_target = Versioned { version, value: target_time };
    }

    /// Records a pause or unpause through the HTTP API.
    pub(crate) fn set_paused(&mut self, is_paused: bool, now: u64) {
        let version = advance_past(now, self.is_paused.version.max(self.deletion_time));
        self.is_paused = Versioned { version, value: is_paused };
    }

    /// Records the home hub as of `revision`, if it differs.
    pub(crate) fn set_home(&mut self, home: Option<Home>, revision: u64) {
        if self.home.value != home {
            self.home = Versioned { version: revision, value: home };
        }
    }

    /// Records that `revision` has these rights, if that differs. `None` removes the owner.
    pub(crate) fn reserve(&mut self, rights: Option<&Rights>, revision: u64) {
        if self.rights() != rights || rights.is_some() && !self.is_reserved() {
            let value = rights.map(|rights| Box::new(Ownership::reserve(rights.clone())));
            self.ownership = Versioned { version: revision, value };
        }
    }

    /// Records that `revision` lacks the entry's rights. They then last until the next deletion, or
    /// end now if the entry is deleted and `has_messages` is false.
    pub(crate) fn release(&mut self, has_messages: bool, revision: u64) {
        if has_messages {
            // A deleted topic whose channels remain must not be purged with its rights.
            self.create(revision);
        }
        let value = (self.ownership.value.take().filter(|_| !self.is_tombstone()))
            .map(|ownership| Box::new(ownership.release(self.deletion_time)));
        // With `revision` as the version, a hub that has missed a change of rights would revert it.
        self.ownership = Versioned { version: self.ownership.version.saturating_add(1), value };
    }

    /// Records the declaration as of `revision`, if it differs. The topic or channel still exists
    /// after its declaration is removed.
    pub(crate) fn set_declaration(&mut self, declaration: Declaration, revision: u64) {
        if self.declaration.value != declaration {
            self.declaration = Versioned { version: revision, value: declaration };
            self.create(revision);
        }
    }
}
