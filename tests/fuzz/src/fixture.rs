//! An in-memory topic with one channel for each kind of channel setting.

use std::sync::{Arc, LazyLock};
use std::task::{Poll, Waker};

use nsq_log::{Directory, Quota};
use nsq_peer::{Outcome, Settlement};
use nsq_protocol::MessageId;
use nsq_queue::{
    ConsumerKind, ConsumerOptions, DeferredQuota, DesiredChannel, DesiredTopic, NEVER, Now, SECOND,
    Topic, TopicConfig,
};
use serde_json::{from_value, json};

use crate::broker::parse_frames;

/// The channel names match the format 1 data directory, whose files are fuzz inputs.
static DESIRED_TOPIC: LazyLock<DesiredTopic> = LazyLock::new(|| {
    let build_channel = |(name, settings): (&str, _)| DesiredChannel {
        name: name.to_owned(),
        settings: from_value(settings).unwrap(),
        ..DesiredChannel::default()
    };
    let channels = [
        ("billing", json!({})),
        ("keyed", json!({ "ordering": { "key": "/k" } })),
        ("sorted", json!({ "ordering": { "sortBy": "/n", "window": "1s" } })),
        ("odd", json!({ "filter": [{ "key": "/odd", "equals": "1" }] })),
    ];
    let settings = json!({
        "deduplicate": { "key": "/id", "window": "1h" },
        "retention": { "maxSize": 4000 },
    });
    let (settings, channels) = (from_value(settings).unwrap(), channels.map(build_channel).into());
    DesiredTopic { settings, channels, ..DesiredTopic::default() }
});

/// The topic under test and its clock.
pub struct Fixture {
    pub topic: Topic,
    pub now: Now,
}

impl Fixture {
    /// Opens the topic in `directory` and applies its settings.
    pub fn open(directory: &Directory) -> std::io::Result<Self> {
        let now = Now { wall: 1_800_000_000 * SECOND, monotonic: 1_800_000_000 * SECOND };
        let config = TopicConfig {
            quota: Arc::new(Quota::new(1 << 20)),
            memory: Arc::new(nsq_memory::MemoryBudget::unlimited()),
            deferred_quota: Arc::new(DeferredQuota::new(
                1 << 20,
                &nsq_memory::MemoryBudget::unlimited(),
            )),
            segment_bytes: 2000,
            is_ephemeral: false,
            is_clustered: false,
            seed: 0,
        };
        let mut topic = Topic::open(directory.clone(), config, now)?;
        topic.reconcile(&DESIRED_TOPIC, now)?;
        Ok(Self { topic, now })
    }

    fn advance_one_second(&mut self) {
        self.now = Now { wall: self.now.wall + SECOND, monotonic: self.now.monotonic + SECOND };
        self.topic.advance_time(self.now);
        self.flush();
    }

    /// Flushes the log and records the flush in a checkpoint.
    pub fn flush_and_checkpoint(&mut self) {
        self.flush();
        self.topic.run_maintenance(self.now);
    }

    fn flush(&mut self) {
        let flush = self.topic.begin_flush();
        flush.run().unwrap();
        self.topic.end_flush(flush, true, self.now);
    }

    /// Finishes every message delivered within 4 s and returns the sorted frame data.
    pub fn consume(&mut self) -> Vec<Vec<u8>> {
        let options = ConsumerOptions { connection_id: 0, timeout: NEVER / 4, sample_rate: None };
        let subscribe = |channel: &DesiredChannel| {
            self.topic.subscribe(&channel.name, ConsumerKind::Client(options))
        };
        let keys: Vec<_> = DESIRED_TOPIC.channels.iter().filter_map(subscribe).collect();
        let mut messages = Vec::new();
        for _ in 0..4 {
            self.advance_one_second();
            for &key in &keys {
                self.topic.set_ready_count(key, 100, self.now);
                let mut output = Vec::new();
                while self.topic.poll_output(key, &mut output, Waker::noop(), self.now)
                    == Poll::Ready(Some(()))
                {
                    for (_, data) in parse_frames(&std::mem::take(&mut output)) {
                        let id = MessageId::from_hex(data[10..26].try_into().unwrap()).unwrap();
                        let settlement =
                            Settlement { first_id: id.0, count: 1, outcome: Outcome::Finished };
                        self.topic.settle_deliveries(key, &[settlement], self.now, |_, _| {});
                        messages.push(data.to_vec());
                    }
                }
            }
        }
        messages.sort();
        messages
    }
}
