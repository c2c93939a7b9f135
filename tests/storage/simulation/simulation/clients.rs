//! The actions of producers, consumers and administrators.

use std::task::{Poll, Waker};

use nsq_log::AppendError;
use nsq_peer::{Outcome, Settlement};
use nsq_protocol::{Bodies, MessageId};
use nsq_queue::{
    ConsumerKey, ConsumerKind, ConsumerOptions, DesiredChannel, MILLISECOND, Nanos, PublishError,
    SECOND,
};
use serde_json::json;

use super::Simulation;
use crate::model::{Delivery, Durability, FaultKind, MessageNumber, build_body, parse_number};

pub const MAX_DELAY: Nanos = 6 * SECOND;

/// A subscription and its in-flight messages.
pub struct Consumer {
    key: ConsumerKey,
    /// The number and id of each in-flight message.
    pub in_flight: Vec<(MessageNumber, u64)>,
}

impl Simulation {
    fn choose_delay(&mut self) -> Nanos {
        self.rng.u64(MILLISECOND..MAX_DELAY)
    }

    /// Publishes a random batch, directly or through the sidecar.
    pub(super) fn publish(&mut self) {
        let message_count = self.model.messages.len();
        if self.desired.settings.deduplicate.is_some() && message_count > 0 && self.rng.u8(..3) == 0
        {
            let number = self.rng.usize(message_count.saturating_sub(12)..message_count);
            return self.republish(number);
        }
        let is_deferred = self.rng.u8(..8) == 0;
        let delay = if is_deferred { self.choose_delay() } else { 0 };
        // A batch of more than 256 messages spans several records.
        let max_count =
            if self.rng.u16(..400) == 0 && self.limits.quota == u64::MAX { 300 } else { 8 };
        let count = if is_deferred { 1 } else { self.rng.usize(max_count - 7..=max_count) };
        let numbers: Vec<_> =
            self.model.create_messages(count, self.now.monotonic + delay).collect();
        let batch = self.prepare_batch(&numbers);
        match &mut self.sidecar {
            // Limits the handoff size, which in production is far below the quota.
            Some(sidecar) if sidecar.unacked.len() < 20 && self.rng.bool() => {
                tracing::info!(?numbers, delay, "published to the sidecar");
                sidecar.publish(&numbers, Bodies(&batch), delay, self.now);
                for number in numbers {
                    self.model.messages[number].was_queued_before_fan_out = true;
                    self.model.record_publish_result(number, Durability::Indeterminate);
                }
                // After a restart, sequence numbers are recovered only up to the first gap in the
                // log.
                let gap_causes =
                    [FaultKind::CorruptLog, FaultKind::PowerLoss, FaultKind::FailedSync];
                if gap_causes.into_iter().any(|fault_kind| self.model.has_fault(fault_kind)) {
                    self.allow_handoff_duplicates();
                }
                self.hand_off();
            }
            _ => _ = self.publish_directly(&numbers, &batch, delay),
        }
    }

    /// Republishes message `number`, as a producer does after a lost response.
    fn republish(&mut self, number: MessageNumber) {
        let has_dedup_keys =
            self.model.has_only_faults(&[FaultKind::Restart, FaultKind::PowerLoss]);
        let message = &mut self.model.messages[number];
        message.may_be_duplicated |=
            message.durability <= Durability::Indeterminate || !has_dedup_keys;
        message.was_queued_before_fan_out = true;
        let delay = message.due_time.saturating_sub(self.now.monotonic);
        let batch = self.prepare_batch(&[number]);
        self.publish_directly(&[number], &batch, delay);
    }

    /// Records a publish attempt for `numbers` and returns their encoded batch.
    pub(super) fn prepare_batch(&mut self, numbers: &[MessageNumber]) -> Vec<u8> {
        let mut batch = Vec::new();
        for number in numbers {
            self.model.record_publish(*number, self.now.wall);
            self.model.messages[*number].was_queued_before_fan_out |=
                self.desired.is_paused || self.desired.channels.is_empty();
            Bodies::push(&mut batch, build_body(*number).as_bytes());
        }
        batch
    }

    /// Publishes `batch` to the broker under test and returns whether it succeeded.
    pub(super) fn publish_directly(
        &mut self,
        numbers: &[MessageNumber],
        batch: &[u8],
        delay: Nanos,
    ) -> bool {
        let Some(broker) = &mut self.broker else { return false };
        let outcome = broker.topic.publish(&[Bodies(batch)], delay, self.now);
        tracing::info!(?numbers, delay, ?outcome, "published");
        if self.rng.u8(..4) == 0 {
            broker.topic.request_flush();
        }
        let has_failed = self.record_disk_failures();
        let is_space_limited = self.limits.quota < u64::MAX || self.disk.has_space_limit();
        let durability = match &outcome {
            _ if self.disk.is_process_killed() => Durability::Indeterminate,
            Ok(_) => Durability::Logged(self.now.monotonic),
            Err(PublishError::Append(AppendError::Full { .. })) if is_space_limited => {
                Durability::Rejected
            }
            Err(PublishError::Append(AppendError::Io(_))) if has_failed => {
                Durability::Indeterminate
            }
            Err(error) => panic!("publish rejected without an injected fault: {error}"),
        };
        numbers.iter().for_each(|number| self.model.record_publish_result(*number, durability));
        outcome.is_ok()
    }

    /// Sends the sidecar's next handoff, if the broker is running.
    pub(super) fn hand_off(&mut self) {
        if let (Some(sidecar), Some(broker)) = (&mut self.sidecar, &mut self.broker)
            && !sidecar.hand_off(&mut broker.topic, self.now)
        {
            self.allow_handoff_duplicates();
        }
    }

    /// Allows duplicates of unacknowledged handoffs: the sidecar resends them, and the broker may
    /// have stored them but lost their sequence numbers.
    pub(super) fn allow_handoff_duplicates(&mut self) {
        for (number, _) in self.sidecar.iter().flat_map(|sidecar| &sidecar.unacked) {
            self.model.messages[*number].may_be_duplicated = true;
        }
    }

    /// Creates, deletes or empties a channel, or pauses or unpauses the topic.
    pub(super) fn apply_random_admin_action(&mut self) {
        let index = self.rng.usize(..self.desired.channels.len().max(1));
        match self.rng.u8(..8) {
            _ if self.desired.channels.is_empty() => self.add_channel(),
            _ if self.desired.is_paused => self.desired.is_paused = false,
            0..3 if self.desired.channels.len() < 3 => self.add_channel(),
            3..5 if index > 0 => {
                let name = self.desired.channels.remove(index).name;
                self.consumers.remove(&name);
                self.model.delete_channel(&name);
            }
            5 => {
                let name = self.desired.channels[index].name.clone();
                self.unsubscribe(&name);
                self.desired.channels[index].empty_cutoff_time = self.now.wall;
                self.model.reset_channel(&name);
            }
            6 => self.desired.is_paused = true,
            _ => {}
        }
        self.reconcile();
    }

    /// Adds a channel with a random name to the desired state.
    pub(super) fn add_channel(&mut self) {
        let name = format!("c{}", self.rng.u32(..));
        let ordering = (self.rng.u8(..5) == 0).then(|| json!({ "key": "/key" }));
        let settings = serde_json::from_value(json!({ "ordering": ordering })).unwrap();
        self.model.reset_channel(&name);
        self.desired.channels.push(DesiredChannel {
            name,
            creation_time: self.now.wall,
            settings,
            ..DesiredChannel::default()
        });
    }

    /// Reconciles the topic with the desired state, if the broker is running.
    pub(super) fn reconcile(&mut self) {
        let channels =
            self.desired.channels.iter().map(|channel| (&channel.name, channel.empty_cutoff_time));
        tracing::info!(self.desired.is_paused, channels = ?channels.collect::<Vec<_>>(), "reconciling");
        if let Some(broker) = &mut self.broker {
            broker.reconcile(&self.desired, self.now);
        }
    }

    /// Connects or disconnects the consumer of a random channel.
    pub(super) fn toggle_subscription(&mut self) {
        let Some(channel) = self.rng.choice(&self.desired.channels) else {
            return self.apply_random_admin_action();
        };
        let name = channel.name.clone();
        if self.consumers.contains_key(&name) {
            self.unsubscribe(&name)
        } else {
            self.subscribe(&name)
        }
    }

    /// Subscribes to channel `name`, unless it already has a consumer.
    pub(super) fn subscribe(&mut self, name: &str) {
        let Some(broker) = self.broker.as_mut().filter(|_| !self.consumers.contains_key(name))
        else {
            return;
        };
        let options =
            ConsumerOptions { connection_id: 0, timeout: 3600 * SECOND, sample_rate: None };
        let key = broker
            .topic
            .subscribe(name, ConsumerKind::Client(options))
            .expect("the channel does not exist");
        broker.topic.set_ready_count(key, self.rng.u64(5..60), self.now);
        self.consumers.insert(name.to_owned(), Consumer { key, in_flight: Vec::new() });
    }

    fn unsubscribe(&mut self, name: &str) {
        if let (Some(consumer), Some(broker)) = (self.consumers.remove(name), &mut self.broker) {
            broker.topic.unsubscribe(consumer.key, self.now);
            let numbers: Vec<_> = consumer.in_flight.iter().map(|(number, _)| *number).collect();
            self.model.record_disconnect(name, &numbers);
        }
    }

    /// Makes a random channel's consumer finish most of its messages, and requeue or hold the
    /// others.
    pub(super) fn consume(&mut self) {
        if self.broker.as_ref().is_some_and(|broker| broker.needs_reconcile) {
            return self.reconcile();
        }
        self.hand_off();
        let Some(channel) = self.rng.choice(&self.desired.channels) else { return };
        let name = channel.name.clone();
        self.subscribe(&name);
        self.settle_in_flight(&name, |simulation| match simulation.rng.u8(..24) {
            0..2 => None,
            2 => Some(Outcome::Requeued { delay: simulation.choose_delay() }),
            _ => Some(Outcome::Finished),
        });
    }

    /// Settles each in-flight message of channel `name`, unless `decide` returns `None`.
    pub(super) fn settle_in_flight(
        &mut self,
        name: &str,
        decide: impl Fn(&mut Self) -> Option<Outcome>,
    ) {
        let Some(mut consumer) = self.consumers.remove(name) else { return };
        let mut settlements = Vec::new();
        consumer.in_flight.retain(|&(number, first_id)| {
            let Some(outcome) = decide(self) else { return true };
            tracing::info!(name, number, ?outcome);
            match outcome {
                Outcome::Requeued { delay } => {
                    self.model.record_requeue(name, number, self.now.monotonic + delay)
                }
                _ => self.model.record_finish(name, number, self.now.monotonic),
            }
            Settlement { first_id, count: 1, outcome }.append_to(&mut settlements);
            false
        });
        if let Some(broker) = &mut self.broker {
            // A message leaves its consumer only if a disk fault delayed emptying the channel.
            let is_fault_free = self.model.has_only_faults(&[FaultKind::Restart]);
            let on_unknown_id = |id, _: &_| assert!(!is_fault_free, "{id:x} is not in flight");
            broker.topic.settle_deliveries(consumer.key, &settlements, self.now, on_unknown_id);
        }
        self.consumers.insert(name.to_owned(), consumer);
    }

    /// Polls all consumers and checks each delivery against the model.
    pub(super) fn receive_deliveries(&mut self) {
        let Some(broker) = &mut self.broker else { return };
        for (name, consumer) in &mut self.consumers {
            let mut frames = Vec::new();
            while broker.topic.poll_output(consumer.key, &mut frames, Waker::noop(), self.now)
                == Poll::Ready(Some(()))
            {
                self.summary.delivery_checksum =
                    self.summary.delivery_checksum.rotate_left(1) ^ crc32fast::hash(&frames);
                for delivery in Bodies(&frames).map(parse_delivery) {
                    let number = parse_number(delivery.body);
                    tracing::info!(name, number, delivery.attempts, "delivered");
                    let number = self.model.check_delivery(name, &delivery, self.now.monotonic);
                    consumer.in_flight.push((number, delivery.id));
                }
                frames.clear();
            }
        }
    }
}

fn parse_delivery(frame: &[u8]) -> Delivery<'_> {
    Delivery {
        timestamp: u64::from_be_bytes(frame[4..12].try_into().unwrap()),
        attempts: u16::from_be_bytes(frame[12..14].try_into().unwrap()),
        id: MessageId::from_hex(frame[14..30].try_into().unwrap()).unwrap().0,
        body: &frame[30..],
    }
}
