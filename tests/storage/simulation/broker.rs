//! A simulated broker process with one topic, which it drives as nsqd does.

use std::error::Error;
use std::sync::Arc;

use fastrand::Rng;
use nsq_log::{Directory, Quota, Store};
use nsq_queue::{DeferredQuota, DesiredTopic, Nanos, Now, PendingFlush, Topic, TopicConfig};
use nsq_storage_tests::FaultyDisk;

use crate::model::FlushScope;

pub const TOPIC_DIRECTORY: &str = "data/topics/t";

/// The segment size and disk quota of a run, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct SizeLimits {
    pub segment_bytes: u32,
    pub quota: u64,
}

/// The state that is lost when the process is killed.
pub struct Broker {
    pub topic: Topic,
    pub flush: Option<Flush>,
    /// The last reconciliation with the desired state failed.
    pub needs_reconcile: bool,
}

/// A flush in progress. nsqd runs it on another thread, so the topic stays active meanwhile.
pub struct Flush {
    pub pending: PendingFlush,
    pub scope: FlushScope,
    /// The stream id and last sequence number that can be acknowledged after this flush.
    pub pending_ack: Option<(u64, u64)>,
    pub has_run: bool,
    pub next_step_time: Nanos,
}

/// Builds a topic configuration with `limits` and a random seed.
pub fn build_config(limits: SizeLimits, rng: &mut Rng) -> TopicConfig {
    TopicConfig {
        quota: Arc::new(Quota::new(limits.quota)),
        memory: Arc::new(nsq_memory::MemoryBudget::unlimited()),
        deferred_quota: Arc::new(DeferredQuota::new(
            u64::MAX,
            &nsq_memory::MemoryBudget::unlimited(),
        )),
        segment_bytes: limits.segment_bytes,
        is_ephemeral: false,
        is_clustered: false,
        seed: rng.u64(..),
    }
}

impl Broker {
    /// Opens the store and the topic on `disk`.
    pub fn start(disk: &FaultyDisk, config: TopicConfig, now: Now) -> Result<Self, Box<dyn Error>> {
        let store = Store::open(Directory::new(Arc::new(disk.clone()), "data"))?;
        let topic = Topic::open(store.open_topic_directory("t")?, config, now)?;
        Ok(Self { topic, flush: None, needs_reconcile: true })
    }

    /// Applies `desired` to the topic and records whether a retry is needed.
    pub fn reconcile(&mut self, desired: &DesiredTopic, now: Now) {
        self.needs_reconcile = self.topic.reconcile(desired, now).is_err();
    }
}
