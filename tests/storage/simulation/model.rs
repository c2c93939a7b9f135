//! A per-message model of `docs/guarantees.md`, independent of logs and cursors.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use nsq_queue::{MILLISECOND, Nanos};

/// The maximum time until a change is checkpointed and its flush starts.
pub const MAX_CHECKPOINT_DELAY: Nanos = 250 * MILLISECOND;

/// Identifies a message by the order of its first publish.
pub type MessageNumber = usize;

/// The prefix of each body, which the message number follows.
pub const BODY_PREFIX: &str = r#"{"n":"#;

/// Builds the JSON body of message `number`.
pub fn build_body(number: MessageNumber) -> String {
    let padding = "x".repeat(number * 37 % 90);
    format!(r#"{BODY_PREFIX}{number},"key":{},"padding":"{padding}"}}"#, number % 5)
}

/// Parses the message number from the start of `text`.
pub fn parse_number(text: &[u8]) -> Option<MessageNumber> {
    let digits = text.strip_prefix(BODY_PREFIX.as_bytes())?.split(|byte| *byte == b',').next()?;
    str::from_utf8(digits).ok()?.parse().ok()
}

/// The delivery guarantee that a message has reached, from weakest to strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Durability {
    /// The message must not be delivered.
    Rejected,
    /// The message may or may not be delivered.
    Indeterminate,
    /// The message was acknowledged at this time, and survives a process kill.
    Logged(Nanos),
    /// The message also survives a power loss.
    Flushed,
}

/// A fault that has occurred, which relaxes some guarantees.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FaultKind {
    Restart,
    PowerLoss,
    FailedRead,
    /// Any failure to modify a file or directory.
    FailedWrite,
    FailedSync,
    CorruptLog,
    CorruptCheckpoint,
}

/// The expected state of a published message.
#[derive(Debug)]
pub struct Message {
    pub durability: Durability,
    /// The id that each publish attempt received, by timestamp.
    ids: BTreeMap<Nanos, Option<u64>>,
    pub due_time: Nanos,
    /// It was queued before fan-out, so channels created later may receive it too.
    pub was_queued_before_fan_out: bool,
    /// It was resent when the broker may have had no record of the first attempt.
    pub may_be_duplicated: bool,
    /// `Some` if its record is corrupt, with whether a durable checkpoint counted it by then.
    corruption: Option<bool>,
}

#[derive(Debug, Default)]
struct Channel {
    /// The first message that the channel must deliver.
    first_number: MessageNumber,
    delivery_states: BTreeMap<MessageNumber, DeliveryState>,
    reported_lost_count: u64,
}

/// The state of a delivered message in one channel.
#[derive(Debug, Default)]
struct DeliveryState {
    /// The deliveries that did not end with a shared disconnect.
    delivery_count: u16,
    /// The lone disconnects that directly followed a shared one. They count no attempt, unless a
    /// restart came between the two.
    uncharged_count: u16,
    follows_shared_disconnect: bool,
    is_in_flight: bool,
    due_time: Nanos,
    finish_time: Option<Nanos>,
    may_be_redelivered: bool,
}

/// The fields of a message frame.
#[derive(Debug)]
pub struct Delivery<'a> {
    pub id: u64,
    pub timestamp: Nanos,
    pub attempts: u16,
    pub body: &'a [u8],
}

/// The publishes and checkpoints that a flush makes durable.
#[derive(Clone, Copy, Debug)]
pub struct FlushScope {
    start_time: Nanos,
    checkpointed_before: Nanos,
}

/// The expected state of the topic and its channels.
#[derive(Debug, Default)]
pub struct Model {
    pub messages: Vec<Message>,
    channels: BTreeMap<String, Channel>,
    numbers_by_id: BTreeMap<u64, MessageNumber>,
    fault_kinds: BTreeSet<FaultKind>,
    last_fault_time: Nanos,
    /// Changes before this time survive a process kill.
    checkpointed_before: Nanos,
    /// Changes before this time survive a power loss.
    flushed_before: Nanos,
    /// The messages in state [`Durability::Logged`].
    logged: Vec<MessageNumber>,
}

impl Model {
    /// Returns whether a fault of `fault_kind` has occurred.
    pub fn has_fault(&self, fault_kind: FaultKind) -> bool {
        self.fault_kinds.contains(&fault_kind)
    }

    /// Returns whether every fault so far is in `allowed`.
    pub fn has_only_faults(&self, allowed: &[FaultKind]) -> bool {
        self.fault_kinds.iter().all(|fault_kind| allowed.contains(fault_kind))
    }

    /// Adds `count` unpublished messages and returns their numbers.
    pub fn create_messages(&mut self, count: usize, due_time: Nanos) -> Range<MessageNumber> {
        let first_number = self.messages.len();
        self.messages.resize_with(first_number + count, || Message {
            durability: Durability::Rejected,
            ids: BTreeMap::new(),
            due_time,
            was_queued_before_fan_out: false,
            may_be_duplicated: false,
            corruption: None,
        });
        first_number..first_number + count
    }

    /// Records a publish attempt at `timestamp`.
    pub fn record_publish(&mut self, number: MessageNumber, timestamp: Nanos) {
        self.messages[number].ids.insert(timestamp, None);
    }

    /// Records the result of a publish. It never lowers the message's durability.
    pub fn record_publish_result(&mut self, number: MessageNumber, durability: Durability) {
        let message = &mut self.messages[number];
        if !matches!(
            (message.durability, durability),
            (Durability::Logged(_), Durability::Logged(_))
        ) {
            message.durability = message.durability.max(durability);
        }
        self.logged.extend(matches!(durability, Durability::Logged(_)).then_some(number));
    }

    /// Creates or empties a channel. A topic's first channel inherits the existing messages.
    pub fn reset_channel(&mut self, name: &str) {
        let first_number = if self.channels.is_empty() { 0 } else { self.messages.len() };
        self.channels.entry(name.to_owned()).or_default().first_number = first_number;
    }

    /// Removes a channel and its expectations.
    pub fn delete_channel(&mut self, name: &str) {
        self.channels.remove(name);
    }

    /// Checks a delivery on channel `name` against the guarantees and returns its message number.
    pub fn check_delivery(&mut self, name: &str, delivery: &Delivery, now: Nanos) -> MessageNumber {
        let is_fault_free = self.fault_kinds.is_empty();
        let has_valid_checkpoint = !self.has_fault(FaultKind::CorruptCheckpoint);
        let has_exact_channel_state = self.has_only_faults(&[FaultKind::Restart]);
        let number = parse_number(delivery.body)
            .filter(|number| *number < self.messages.len())
            .filter(|number| build_body(*number).as_bytes() == delivery.body);
        let number = number.unwrap_or_else(|| panic!("unknown or altered message: {delivery:?}"));
        let message = &mut self.messages[number];
        assert!(
            message.durability != Durability::Rejected,
            "rejected message {number} was delivered"
        );
        let id = message
            .ids
            .get_mut(&delivery.timestamp)
            .expect("the timestamp matches no publish attempt");
        assert_eq!(
            *id.get_or_insert(delivery.id),
            delivery.id,
            "the id of message {number} changed"
        );
        assert_eq!(
            *self.numbers_by_id.entry(delivery.id).or_insert(number),
            number,
            "message {number} shares its id with another"
        );
        assert!(
            message.due_time <= now || !has_valid_checkpoint,
            "message {number} was delivered before its due time"
        );

        let channel = self.channels.get_mut(name).unwrap();
        let belongs_to_channel =
            number >= channel.first_number || message.was_queued_before_fan_out;
        assert!(
            belongs_to_channel || !has_exact_channel_state,
            "message {number} predates channel {name}"
        );
        let state = channel.delivery_states.entry(number).or_default();
        let is_deliverable =
            !state.is_in_flight && (state.finish_time.is_none() || state.may_be_redelivered);
        let is_exempt = message.may_be_duplicated || !has_valid_checkpoint || !belongs_to_channel;
        assert!(
            is_deliverable || is_exempt,
            "duplicate delivery of message {number} in {name}: {state:?}"
        );
        assert!(
            state.due_time <= now || is_exempt,
            "requeued message {number} in {name} was delivered early"
        );
        state.delivery_count += 1;
        let exact_attempts = state.delivery_count - state.uncharged_count;
        let attempts = if is_fault_free && !is_exempt {
            exact_attempts..=exact_attempts
        } else {
            1..=state.delivery_count
        };
        assert!(
            attempts.contains(&delivery.attempts),
            "wrong attempts for message {number} in {name}"
        );
        state.is_in_flight = true;
        number
    }

    /// Records a FIN.
    pub fn record_finish(&mut self, name: &str, number: MessageNumber, now: Nanos) {
        let state = self.get_delivery_state(name, number);
        (state.is_in_flight, state.finish_time, state.may_be_redelivered) =
            (false, Some(now), false);
    }

    /// Records a REQ that defers the message until `due_time`.
    pub fn record_requeue(&mut self, name: &str, number: MessageNumber, due_time: Nanos) {
        let state = self.get_delivery_state(name, number);
        (state.is_in_flight, state.due_time) = (false, due_time);
        state.follows_shared_disconnect = false;
    }

    /// Requeues the messages that a consumer held at its disconnect. If there are several, none
    /// is charged an attempt.
    pub fn record_disconnect(&mut self, name: &str, numbers: &[MessageNumber]) {
        for number in numbers {
            let state = self.get_delivery_state(name, *number);
            let is_shared = numbers.len() > 1;
            state.delivery_count -= u16::from(is_shared);
            state.uncharged_count += u16::from(!is_shared && state.follows_shared_disconnect);
            (state.is_in_flight, state.due_time, state.follows_shared_disconnect) =
                (false, 0, is_shared);
        }
    }

    fn get_delivery_state(&mut self, name: &str, number: MessageNumber) -> &mut DeliveryState {
        self.channels
            .get_mut(name)
            .and_then(|channel| channel.delivery_states.get_mut(&number))
            .unwrap()
    }

    /// Records that the broker has run all timers up to `now`. Asserts that no flush is overdue.
    pub fn advance_time(&mut self, now: Nanos, is_flushing: bool) {
        if now > self.last_fault_time + MAX_CHECKPOINT_DELAY {
            self.checkpointed_before = now - MAX_CHECKPOINT_DELAY;
            let oldest = self.logged.first().map(|number| self.messages[*number].durability);
            let is_overdue =
                matches!(oldest, Some(Durability::Logged(time)) if time < self.checkpointed_before);
            assert!(
                is_flushing || !is_overdue,
                "no flush has started for messages {:?}",
                self.logged
            );
        }
    }

    /// Returns the scope of a flush that starts at `now`.
    pub fn begin_flush(&self, now: Nanos) -> FlushScope {
        FlushScope { start_time: now, checkpointed_before: self.checkpointed_before }
    }

    /// Records a successful flush of `scope`.
    pub fn end_flush(&mut self, scope: FlushScope) {
        self.flushed_before = scope.checkpointed_before;
        self.logged.retain(|number| {
            let durability = &mut self.messages[*number].durability;
            if matches!(*durability, Durability::Logged(time) if time <= scope.start_time) {
                *durability = Durability::Flushed;
            }
            *durability != Durability::Flushed
        });
    }

    /// Records a fault and relaxes the guarantees that it affects.
    pub fn record_fault(&mut self, fault_kind: FaultKind, now: Nanos) {
        self.fault_kinds.insert(fault_kind);
        self.last_fault_time = now;
        if matches!(fault_kind, FaultKind::PowerLoss | FaultKind::FailedSync) {
            self.checkpointed_before = self.flushed_before;
            for number in self.logged.drain(..) {
                let durability = &mut self.messages[number].durability;
                *durability = if *durability == Durability::Flushed {
                    Durability::Flushed
                } else {
                    Durability::Indeterminate
                };
            }
        }
        if fault_kind == FaultKind::Restart {
            for state in
                self.channels.values_mut().flat_map(|channel| channel.delivery_states.values_mut())
            {
                state.may_be_redelivered |=
                    state.finish_time.is_some_and(|time| time >= self.checkpointed_before);
                (state.is_in_flight, state.due_time) = (false, 0);
            }
            // The previous process's checkpoint is durable only once the new process has rewritten
            // it.
            self.checkpointed_before = self.flushed_before;
        }
    }

    /// Records a process start, which resets the checkpoint deadline.
    pub fn record_start(&mut self, now: Nanos) {
        self.last_fault_time = now;
    }

    /// Records that the log record of message `number` is corrupt.
    pub fn record_corruption(&mut self, number: MessageNumber) {
        let message = &mut self.messages[number];
        let is_checkpointed = message.durability == Durability::Flushed
            && !message.was_queued_before_fan_out
            && message.ids.keys().all(|time| *time < self.flushed_before);
        message.corruption.get_or_insert(is_checkpointed);
    }

    /// Adds one process's count of lost messages for channel `name`.
    pub fn record_lost_count(&mut self, name: &str, count: u64) {
        let is_loss_impossible = self.has_only_faults(&[FaultKind::Restart, FaultKind::FailedRead]);
        assert!(
            count == 0 || !is_loss_impossible,
            "{name} reported {count} lost messages without a cause"
        );
        self.channels
            .entry(name.to_owned())
            .and_modify(|channel| channel.reported_lost_count += count);
    }

    /// Asserts that every acknowledged message was finished, or was corrupt and reported as lost.
    /// Call it after draining all channels.
    pub fn assert_nothing_is_missing(&self) {
        for (name, channel) in &self.channels {
            let mut min_lost_count = 0;
            for (number, message) in self.messages.iter().enumerate().skip(channel.first_number) {
                let is_finished = channel
                    .delivery_states
                    .get(&number)
                    .is_some_and(|state| state.finish_time.is_some());
                if !is_finished && message.durability > Durability::Indeterminate {
                    let corruption = message.corruption;
                    assert!(
                        corruption.is_some(),
                        "message {number} was lost in {name}: {message:?}"
                    );
                    min_lost_count += u64::from(corruption == Some(true));
                }
            }
            let has_valid_checkpoint = !self.has_fault(FaultKind::CorruptCheckpoint);
            assert!(
                min_lost_count <= channel.reported_lost_count || !has_valid_checkpoint,
                "{name} lost {min_lost_count} messages but reported fewer"
            );
        }
    }
}
