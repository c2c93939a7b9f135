//! The final phase: once the disk is repaired, the broker must recover automatically, deliver the
//! remaining messages and delete its obsolete files.

use nsq_peer::Outcome;
use nsq_queue::{ChannelStats, SECOND};

use super::clients::MAX_DELAY;
use super::{RETENTION_BYTES, Simulation};
use crate::corruption::list_topic_files;
use crate::model::FaultKind;

impl Simulation {
    /// Repairs the disk, drains the topic and asserts the final guarantees.
    pub(super) fn recover_and_verify(&mut self) {
        tracing::info!("recovery started");
        self.disk.clear_faults();
        self.disk.cancel_kill();
        self.advance_clock(1);
        if self.broker.is_none() {
            self.start_broker();
        }
        if self.desired.channels.is_empty() {
            self.add_channel();
        }
        self.desired.is_paused = false;
        self.reconcile();
        self.drain();

        let numbers: Vec<_> = self.model.create_messages(1, 0).collect();
        let batch = self.prepare_batch(&numbers);
        assert!(
            self.publish_directly(&numbers, &batch, 0),
            "publishing still fails after the disk was repaired"
        );
        self.drain();
        self.assert_is_empty();
        self.record_lost_counts();
        self.model.assert_nothing_is_missing();
        self.assert_no_leaked_files();

        // All settlements are flushed by now, so they must survive a power loss.
        if !self.model.has_fault(FaultKind::CorruptCheckpoint) {
            self.is_power_loss_pending = true;
            self.kill_broker();
            self.start_broker();
            self.assert_is_empty();
        }
    }

    /// Finishes every message, until none has been delivered for longer than `MAX_DELAY`.
    fn drain(&mut self) {
        let mut last_activity_time = self.now.monotonic;
        for _ in 0..10_000 {
            self.hand_off();
            let mut is_busy = false;
            for name in
                self.desired.channels.iter().map(|channel| channel.name.clone()).collect::<Vec<_>>()
            {
                self.subscribe(&name);
                self.update_model();
                is_busy |= !self.consumers[&name].in_flight.is_empty();
                self.settle_in_flight(&name, |_| Some(Outcome::Finished));
            }
            if is_busy || self.sidecar.as_ref().is_some_and(|sidecar| !sidecar.unacked.is_empty()) {
                last_activity_time = self.now.monotonic;
            } else if self.now.monotonic > last_activity_time + MAX_DELAY {
                return;
            }
            self.advance_clock(if is_busy { 1 } else { SECOND });
        }
        panic!("the channels are not drained after 10000 iterations");
    }

    fn assert_is_empty(&self) {
        let stats = self.broker.as_ref().unwrap().topic.collect_stats();
        assert_eq!(stats.depth, 0, "the topic is not empty");
        for ChannelStats { name, depth, in_flight, deferred, .. } in stats.channels {
            assert_eq!((depth, in_flight, deferred), (0, 0, 0), "channel {name} is not empty");
        }
    }

    fn sum_file_sizes(&self, suffix: &str) -> u64 {
        list_topic_files(&self.disk, suffix).iter().map(|(_, size)| size).sum()
    }

    fn assert_no_leaked_files(&self) {
        let list_files = || list_topic_files(&self.disk, "");
        let segment_bytes = u64::from(self.limits.segment_bytes);
        // Retention may start in a segment that one large batch has grown beyond `segment_bytes`.
        let retained_bytes =
            self.desired.settings.retention.as_ref().map_or(0, |_| 20 * RETENTION_BYTES);
        assert!(
            self.sum_file_sizes(".log") <= retained_bytes + segment_bytes,
            "leaked files: {:?}",
            list_files()
        );
        assert_eq!(self.sum_file_sizes(".spare"), 0, "leaked files: {:?}", list_files());
        assert_eq!(
            list_topic_files(&self.disk, ".state").len(),
            1,
            "leaked files: {:?}",
            list_files()
        );
        if self.model.has_only_faults(&[FaultKind::Restart, FaultKind::FailedRead]) {
            assert_eq!(
                self.sum_file_sizes(".damaged"),
                0,
                "a valid file was quarantined: {:?}",
                list_files()
            );
        }
    }

    /// Asserts that the log exceeds its quota by at most 25%, which allows for relocated copies.
    /// Spare files are not counted.
    pub(super) fn assert_disk_is_bounded(&self) {
        if self.limits.quota < u64::MAX {
            let bytes = self.sum_file_sizes(".log");
            assert!(
                bytes <= self.limits.quota / 4 * 5,
                "the log's {bytes} bytes exceed the quota by over 25%"
            );
        }
    }
}
