//! The simulation loop, which drives a broker, its disk, its clients and the model on a virtual
//! clock.

mod clients;
mod faults;
mod recovery;

use std::collections::BTreeMap;

use fastrand::Rng;
use nsq_queue::{DesiredTopic, MILLISECOND, NEVER, Nanos, Now, SECOND};
use nsq_storage_tests::{DiskBug, DiskStats, FaultyDisk};
use serde_json::json;

use crate::broker::{Broker, Flush, SizeLimits};
use crate::model::{Durability, Model};
use crate::sidecar::Sidecar;
use clients::Consumer;
use faults::Fault;

const STEP_COUNT: usize = 200;
const RETENTION_BYTES: u64 = 3000;

/// A deliberate bug that the simulation must detect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InjectedBug {
    Disk(DiskBug),
    NoChecksum,
}

/// The coverage and output of a run. It is identical for two runs of one seed.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct RunSummary {
    pub disk: DiskStats,
    pub has_relocated: bool,
    /// A checksum of all delivered frames.
    pub delivery_checksum: u32,
}

/// The state of one seeded run.
pub struct Simulation {
    rng: Rng,
    now: Now,
    disk: FaultyDisk,
    limits: SizeLimits,
    /// Replaces the catalog, which is not under test.
    desired: DesiredTopic,
    broker: Option<Broker>,
    sidecar: Option<Sidecar>,
    consumers: BTreeMap<String, Consumer>,
    model: Model,
    /// Each run enables few kinds, so that the guarantees relaxed by one do not mask bugs under
    /// another.
    faults: Vec<Fault>,
    is_power_loss_pending: bool,
    max_flush_duration: Nanos,
    injected_bug: Option<InjectedBug>,
    summary: RunSummary,
}

/// Runs the simulation for `seed`. Panics if a guarantee is violated.
pub fn run(seed: u64, injected_bug: Option<InjectedBug>) -> RunSummary {
    // The log generates the names of spare files from the global generator.
    fastrand::seed(seed);
    let mut simulation = Simulation::new(seed, injected_bug);
    tracing::info!(limits = ?simulation.limits, faults = ?simulation.faults, settings = ?simulation.desired.settings);
    for _ in 0..STEP_COUNT {
        simulation.step();
    }
    simulation.recover_and_verify();
    RunSummary { disk: simulation.disk.stats(), ..simulation.summary }
}

impl Simulation {
    fn new(seed: u64, injected_bug: Option<InjectedBug>) -> Self {
        let mut rng = Rng::with_seed(seed);
        let now = Now { wall: 1_800_000_000 * SECOND, monotonic: 1_800_000_000 * SECOND };
        let segment_bytes = rng.u32(400..2500);
        let quota =
            if rng.u8(..4) == 0 { (10 * u64::from(segment_bytes)).max(12_000) } else { u64::MAX };
        let settings = json!({
            "deduplicate": (rng.u8(..4) == 0).then(|| json!({ "key": "/n", "window": "1h" })),
            "retention": (rng.u8(..6) == 0).then(|| json!({ "maxSize": RETENTION_BYTES })),
        });
        let bug = injected_bug.and_then(|injected_bug| match injected_bug {
            InjectedBug::Disk(bug) => Some(bug),
            InjectedBug::NoChecksum => None,
        });
        Self {
            now,
            disk: FaultyDisk::new(rng.u64(..), bug),
            limits: SizeLimits { segment_bytes, quota },
            desired: DesiredTopic {
                settings: serde_json::from_value(settings).unwrap(),
                ..DesiredTopic::default()
            },
            broker: None,
            sidecar: (rng.u8(..3) == 0).then(|| Sidecar::new(&mut rng, now)),
            consumers: BTreeMap::new(),
            model: Model::default(),
            faults: Fault::choose_subset(&mut rng),
            is_power_loss_pending: false,
            max_flush_duration: rng.choice([1, 50, 400]).unwrap() * MILLISECOND,
            injected_bug,
            summary: RunSummary::default(),
            rng,
        }
    }

    fn step(&mut self) {
        // Gives each step a distinct timestamp.
        self.advance_clock(1);
        match self.rng.u8(..100) {
            0..7 => self.inject_fault(),
            7..12 => self.disk.clear_faults(),
            12..40 => {
                let max_duration = self.rng.choice([10, 300, 1000]).unwrap() * MILLISECOND;
                let duration = self.rng.u64(..max_duration);
                self.advance_clock(duration);
            }
            _ if self.broker.is_none() => self.start_broker(),
            40..44 => self.apply_random_admin_action(),
            44..64 => self.publish(),
            64..70 => self.toggle_subscription(),
            _ => self.consume(),
        }
        self.update_model();
        self.assert_disk_is_bounded();
    }

    /// Advances the clock by `duration`, running every timer and flush step that becomes due.
    fn advance_clock(&mut self, duration: Nanos) {
        let end_time = self.now.monotonic + duration;
        for iteration_count in 0.. {
            assert!(
                iteration_count < 100_000,
                "the topic's deadline is still due after {iteration_count} iterations"
            );
            self.begin_flush();
            let next_deadline = self.broker.as_ref().map_or(NEVER, |broker| {
                let flush_step = broker.flush.as_ref().map_or(NEVER, |flush| flush.next_step_time);
                broker.topic.deadline().min(flush_step)
            });
            let current_time = next_deadline.clamp(self.now.monotonic, end_time);
            self.now = Now { wall: current_time, monotonic: current_time };
            let Some(broker) = &mut self.broker else { return };
            self.model.advance_time(current_time, broker.flush.is_some());
            if next_deadline > end_time {
                return;
            }
            if broker.flush.as_ref().is_some_and(|flush| flush.next_step_time <= current_time) {
                self.continue_flush();
            } else {
                tracing::info!(at = current_time % (1000 * SECOND), "advance");
                let log_end = broker.topic.log_end();
                broker.topic.advance_time(self.now);
                let has_written =
                    broker.topic.log_end() > log_end && broker.topic.log_end().offset > 0;
                self.summary.has_relocated |= has_written;
            }
            self.update_model();
        }
    }

    fn begin_flush(&mut self) {
        let Some(broker) = &mut self.broker else { return };
        if broker.flush.is_none() && broker.topic.is_flush_requested() {
            tracing::info!("flush started");
            broker.flush = Some(Flush {
                pending: broker.topic.begin_flush(),
                scope: self.model.begin_flush(self.now.monotonic),
                pending_ack: self.sidecar.as_mut().and_then(|sidecar| sidecar.pending_ack.take()),
                has_run: false,
                next_step_time: self.now.monotonic + self.rng.u64(1..self.max_flush_duration),
            });
        }
    }

    fn continue_flush(&mut self) {
        let Some(broker) = &mut self.broker else { return };
        let Some(flush) = broker.flush.take() else { return };
        if !flush.has_run && flush.pending.run().is_ok() {
            let next_step_time = self.now.monotonic + self.rng.u64(..self.max_flush_duration / 4);
            broker.flush = Some(Flush { has_run: true, next_step_time, ..flush });
            return;
        }
        tracing::info!(succeeded = flush.has_run, "flush ended");
        broker.topic.end_flush(flush.pending, flush.has_run, self.now);
        if flush.has_run {
            self.model.end_flush(flush.scope);
        }
        let Some(sidecar) = self.sidecar.as_mut().filter(|_| !self.disk.is_process_killed()) else {
            return;
        };
        if flush.has_run {
            let acked_numbers =
                flush.pending_ack.map(|pending_ack| sidecar.handle_ack(pending_ack, self.now));
            for number in acked_numbers.into_iter().flatten() {
                self.model.record_publish_result(number, Durability::Flushed);
            }
        } else {
            for (stream_id, _) in flush.pending_ack.into_iter().chain(sidecar.pending_ack.take()) {
                sidecar.handle_rejection(stream_id, self.now);
            }
        }
    }

    /// Passes the last action's deliveries and disk failures to the model, and applies a pending
    /// kill.
    fn update_model(&mut self) {
        self.receive_deliveries();
        self.record_disk_failures();
        if self.disk.is_process_killed() {
            self.kill_broker();
        }
    }
}
