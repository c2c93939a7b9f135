//! Random interleavings of publishes, settlements, frames, rejections and faults.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use nsq_peer::Outcome;
use nsq_queue::{ConsumerKey, MILLISECOND, Nanos, SECOND};
use serde_json::json;

use super::{SECOND_CHANNEL, create_cluster, set_rejecting};
use crate::fixture::{CHANNEL, Fixture, Message};
use crate::for_each_seed;
use crate::link::Link;

const CHANNELS: [&str; 2] = [CHANNEL, SECOND_CHANNEL];

/// A channel's name and a message's number.
type MessageKey = (&'static str, u64);

struct Simulation {
    sidecar: Fixture,
    links: [Link; 2],
    rng: Rng,
    has_faults: bool,
    remaining_stall_count: u8,
    /// With a short one, consumers are fast enough for local prefetch.
    time_step: Nanos,
    consumers: Vec<(&'static str, ConsumerKey)>,
    in_flight: Vec<(MessageKey, ConsumerKey, Message)>,
    /// The end of the sidecar's log after each message, by its number.
    log_ends: Vec<nsq_log::Position>,
    requeue_counts: BTreeMap<MessageKey, u16>,
    finished: BTreeSet<MessageKey>,
}

impl Simulation {
    fn run(seed: u64, has_faults: bool) -> Self {
        let ((mut sidecar, links), mut rng) = (create_cluster(seed, true), Rng::with_seed(seed));
        let consumers = [CHANNEL, CHANNEL, SECOND_CHANNEL]
            .map(|channel| (channel, sidecar.subscribe_to(channel, rng.u64(1..12))))
            .into();
        let (in_flight, log_ends, requeue_counts, finished) = Default::default();
        let mut simulation = Self {
            sidecar,
            links,
            rng,
            has_faults,
            remaining_stall_count: 5,
            time_step: [15 * MILLISECOND, MILLISECOND / 2][seed as usize % 2],
            consumers,
            in_flight,
            log_ends,
            requeue_counts,
            finished,
        };
        (0..1500).for_each(|_| simulation.run_step());
        simulation
    }

    fn run_step(&mut self) {
        let Self { sidecar, rng, .. } = self;
        let link = &mut self.links[rng.usize(..2)];
        match rng.u8(..100) {
            0..4 => {
                let numbers = self.log_ends.len()..self.log_ends.len() + rng.usize(1..5);
                let delay = if rng.u8(..10) == 0 { 50 * MILLISECOND } else { 0 };
                sidecar.publish(numbers.clone().map(|n| json!({ "n": n }).to_string()), delay);
                self.log_ends.resize(numbers.end, sidecar.topic.log_end());
            }
            4..14 => link.poll_frames(sidecar),
            14..44 => _ = link.transfer_to_hub(),
            44..60 => _ = link.transfer_to_sidecar(sidecar),
            60..90 if !self.in_flight.is_empty() => {
                let delay = rng.u64(..2) * 30 * MILLISECOND;
                let outcome =
                    if rng.u8(..5) == 0 { Outcome::Requeued { delay } } else { Outcome::Finished };
                let index = rng.usize(..self.in_flight.len());
                self.settle(index, outcome);
            }
            90..97 => self.advance_clock(self.time_step),
            97 => set_rejecting(&mut link.hub, rng.u8(..3) == 0),
            98 if self.has_faults => {
                link.disconnect(sidecar);
                if rng.bool() {
                    link.hub.restart();
                }
                link.connect(sidecar);
            }
            // An ack timeout. All of them together stay below the message timeout.
            99 if self.has_faults && self.remaining_stall_count > 0 && rng.u8(..3) == 0 => {
                self.remaining_stall_count -= 1;
                self.advance_clock(4 * SECOND);
            }
            _ => {}
        }
        self.receive();
    }

    fn advance_clock(&mut self, duration: Nanos) {
        self.sidecar.advance_clock(duration);
        self.links.iter_mut().for_each(|link| link.hub.advance_clock(duration));
    }

    fn receive(&mut self) {
        for &(channel, consumer) in &self.consumers {
            for message in self.sidecar.receive(consumer) {
                let key = (channel, message.get_number("n"));
                if !self.has_faults {
                    let is_in_flight = self.in_flight.iter().any(|(other, ..)| *other == key);
                    assert!(!is_in_flight && !self.finished.contains(&key), "duplicate {key:?}");
                    assert_eq!(message.attempts - 1, *self.requeue_counts.entry(key).or_default());
                }
                self.in_flight.push((key, consumer, message));
            }
        }
    }

    fn settle(&mut self, index: usize, outcome: Outcome) {
        let (key, consumer, message) = self.in_flight.swap_remove(index);
        self.sidecar.settle(consumer, &message, outcome);
        match outcome {
            Outcome::Finished => _ = self.finished.insert(key),
            _ => *self.requeue_counts.entry(key).or_default() += 1,
        }
    }

    fn finish_all(&mut self) {
        while !self.in_flight.is_empty() {
            self.settle(0, Outcome::Finished);
        }
    }

    /// Asserts that the sidecar's consumers finish every message, and that no broker keeps one.
    fn assert_drains(mut self) {
        self.links.iter_mut().for_each(|link| set_rejecting(&mut link.hub, false));
        for _ in 0..400 {
            self.finish_all();
            self.links.iter_mut().for_each(|link| link.exchange_frames(&mut self.sidecar));
            self.advance_clock(5 * MILLISECOND);
            self.receive();
        }
        assert_eq!(self.finished.len(), CHANNELS.len() * self.log_ends.len());
        for broker in self.links.iter().map(|link| &link.hub).chain([&self.sidecar]) {
            assert_eq!(broker.topic.count_unfinished(), 0);
        }
    }
}

#[test]
fn rejections_and_requeues_cause_no_duplicate_and_no_extra_attempt() {
    for_each_seed(10, |seed| Simulation::run(seed, false).assert_drains());
}

#[test]
fn lost_links_and_timeouts_leave_no_message_behind() {
    for_each_seed(10, |seed| Simulation::run(seed, true).assert_drains());
}

#[test]
fn acknowledged_messages_survive_the_loss_of_the_sidecar() {
    for_each_seed(10, |seed| {
        let Simulation { sidecar, links, log_ends, mut finished, .. } = Simulation::run(seed, true);
        for Link { mut hub, .. } in links {
            hub.restart();
            hub.advance_clock(SECOND);
            for channel in CHANNELS {
                let consumer = hub.subscribe_to(channel, 100);
                let messages = hub.consume(consumer);
                finished.extend(messages.iter().map(|message| (channel, message.get_number("n"))));
            }
        }
        let acked_position = sidecar.topic.find_handed_off_position();
        let acked_count = log_ends.partition_point(|log_end| *log_end <= acked_position) as u64;
        assert!(acked_count > 0);
        for key in (0..acked_count).flat_map(|number| CHANNELS.map(|channel| (channel, number))) {
            assert!(finished.contains(&key), "{key:?} is lost");
        }
    });
}
