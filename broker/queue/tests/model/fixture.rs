//! An in-memory topic with one channel, and the broker logic needed to drive it.

use std::sync::Arc;
use std::task::Waker;

use fastrand::Rng;
use nsq_log::{Directory, Quota};
use nsq_peer::{EditAction, EditCounts, Outcome, Settlement};
use nsq_protocol::{Bodies, MessageId};
use nsq_queue::{
    ChannelStats, ConsumerKey, ConsumerKind, ConsumerOptions, DeferredQuota, DesiredChannel,
    DesiredTopic, Nanos, Now, PageToken, SECOND, SearchMatch, SearchQuery, Topic, TopicConfig,
};
use nsq_settings::Filter;
use serde_json::Value;

pub const CHANNEL: &str = "work";
pub const TIMEOUT: Nanos = 30 * SECOND;
pub const MAX_DEFERRED: u64 = 5000;
pub const SEGMENT_BYTES: u32 = 16 << 10;

/// The topic under test, with its desired state, clock and random number generator.
pub struct Fixture {
    pub topic: Topic,
    pub desired: DesiredTopic,
    pub now: Now,
    pub rng: Rng,
    pub directory: Directory,
    /// While flushes fail, nothing spills.
    pub is_flush_failing: bool,
}

/// A delivered message.
#[derive(Clone, Debug)]
pub struct Message {
    pub id: u64,
    pub timestamp: Nanos,
    pub attempts: u16,
    pub body: Vec<u8>,
}

impl Message {
    /// Returns the integer `field` of the JSON body.
    pub fn get_number(&self, field: &str) -> u64 {
        serde_json::from_slice::<Value>(&self.body).unwrap()[field].as_u64().unwrap()
    }
}

impl Fixture {
    /// Creates a topic and its channel from settings in the JSON form of a manifest.
    pub fn new(seed: u64, topic: Value, channel: Value) -> Self {
        let channel = DesiredChannel {
            name: CHANNEL.to_owned(),
            settings: serde_json::from_value(channel).unwrap(),
            ..DesiredChannel::default()
        };
        let desired = DesiredTopic {
            settings: serde_json::from_value(topic).unwrap(),
            channels: vec![channel],
            ..DesiredTopic::default()
        };
        let now = Now { wall: 1_800_000_000 * SECOND, monotonic: 1_800_000_000 * SECOND };
        let (directory, mut rng) = (Directory::in_memory(), Rng::with_seed(seed));
        Self {
            topic: open_topic(&directory, &desired, &mut rng, now),
            desired,
            now,
            rng,
            directory,
            is_flush_failing: false,
        }
    }

    /// Simulates SIGKILL and a restart, which invalidates all consumer keys.
    pub fn restart(&mut self) {
        self.topic = open_topic(&self.directory, &self.desired, &mut self.rng, self.now);
    }

    /// Applies the desired state to the topic.
    pub fn reconcile(&mut self) {
        self.topic.reconcile(&self.desired, self.now).unwrap();
    }

    /// Advances the clock by `duration`, running every timer and flush that becomes due.
    pub fn advance_clock(&mut self, duration: Nanos) {
        let end_time = self.now.monotonic + duration;
        loop {
            let step =
                self.topic.deadline().clamp(self.now.monotonic, end_time) - self.now.monotonic;
            self.now = Now { wall: self.now.wall + step, monotonic: self.now.monotonic + step };
            if self.topic.deadline() > end_time {
                return;
            }
            self.topic.advance_time(self.now);
            if self.topic.is_flush_requested() {
                let flush = self.topic.begin_flush();
                let succeeded = !self.is_flush_failing && flush.run().is_ok();
                self.topic.end_flush(flush, succeeded, self.now);
            }
        }
    }

    /// Publishes `bodies` as one batch, deferred by `delay`.
    pub fn publish(&mut self, bodies: impl IntoIterator<Item = String>, delay: Nanos) {
        let mut batch = Vec::new();
        bodies.into_iter().for_each(|body| Bodies::push(&mut batch, body.as_bytes()));
        self.topic.publish(&[Bodies(&batch)], delay, self.now).unwrap();
    }

    /// Adds a consumer with an RDY count of `ready_count`.
    pub fn subscribe(&mut self, ready_count: u64) -> ConsumerKey {
        self.subscribe_to(CHANNEL, ready_count)
    }

    /// Like [`Self::subscribe`], for another `channel`.
    pub fn subscribe_to(&mut self, channel: &str, ready_count: u64) -> ConsumerKey {
        let kind = ConsumerKind::Client(ConsumerOptions {
            connection_id: 0,
            timeout: TIMEOUT,
            sample_rate: None,
        });
        let key = self.topic.subscribe(channel, kind).unwrap();
        self.topic.set_ready_count(key, ready_count, self.now);
        key
    }

    /// Returns the messages that are currently deliverable to consumer `key`.
    pub fn receive(&mut self, key: ConsumerKey) -> Vec<Message> {
        let (mut messages, mut frames) = (Vec::new(), Vec::new());
        self.advance_clock(0);
        while self.topic.poll_output(key, &mut frames, Waker::noop(), self.now).is_ready() {
            messages.extend(Bodies(&frames).map(|frame| Message {
                timestamp: u64::from_be_bytes(frame[4..12].try_into().unwrap()),
                attempts: u16::from_be_bytes(frame[12..14].try_into().unwrap()),
                id: MessageId::from_hex(frame[14..30].try_into().unwrap()).unwrap().0,
                body: frame[30..].to_vec(),
            }));
            frames.clear();
            self.advance_clock(0);
        }
        messages
    }

    /// Applies a FIN or REQ to `message`, which must be in flight.
    pub fn settle(&mut self, key: ConsumerKey, message: &Message, outcome: Outcome) {
        let settlement = Settlement { first_id: message.id, count: 1, outcome };
        self.topic.settle_deliveries(key, &[settlement], self.now, |_, _| {
            panic!("{message:?} is not in flight")
        });
    }

    /// Receives and finishes every message that is available without advancing the clock.
    pub fn consume(&mut self, key: ConsumerKey) -> Vec<Message> {
        let mut consumed = Vec::new();
        loop {
            let messages = self.receive(key);
            if messages.is_empty() {
                return consumed;
            }
            messages.iter().for_each(|message| self.settle(key, message, Outcome::Finished));
            consumed.extend(messages);
        }
    }

    /// Returns all matches of `query`, and checks that a backward search finds the same.
    pub fn browse(&mut self, query: &SearchQuery) -> Vec<SearchMatch> {
        let (mut matches, mut next) = (Vec::new(), Some(PageToken::default()));
        while let Some(token) = next {
            next = self.topic.browse(query, token, &mut matches, self.now).unwrap();
        }
        let (mut reversed, mut next) = (
            Vec::new(),
            Some(PageToken { block: nsq_log::Position::start_of(u64::MAX), index: 0 }),
        );
        while let Some(token) = next {
            next = self.topic.browse_backward(query, token, &mut reversed, self.now).unwrap();
        }
        assert!(
            reversed.iter().rev().map(|found| found.id).eq(matches.iter().map(|found| found.id))
        );
        matches
    }

    /// Applies `action` to all matches of `query`.
    pub fn edit(&mut self, action: EditAction, query: &SearchQuery) -> EditCounts {
        let (mut counts, mut next) = (EditCounts::default(), Some(PageToken::default()));
        while let Some(token) = next {
            next = self.topic.edit_messages(action, query, token, &mut counts, self.now).unwrap();
        }
        counts
    }

    /// Moves one batch of dead letters to `destination`, with `name` as this topic's name.
    pub fn move_dead_letters(&mut self, name: &str, destination: &mut Self) {
        let batch = self.topic.read_dead_letters(name, CHANNEL).unwrap();
        if batch.count() > 0 {
            destination.topic.publish_dead_letters(&batch, destination.now).unwrap();
        }
        self.topic.remove_dead_letters(&batch, self.now);
    }

    /// Returns the channel's statistics.
    pub fn collect_channel_stats(&self) -> ChannelStats {
        self.topic.collect_stats().channels.remove(0)
    }

    /// Returns the total size of the files whose names end with `suffix`.
    pub fn sum_file_sizes(&self, suffix: &str) -> u64 {
        self.directory
            .list_entries()
            .unwrap()
            .iter()
            .filter(|(name, _)| name.ends_with(suffix))
            .map(|(_, size)| size)
            .sum()
    }

    /// Asserts that the channel is empty and that less than one segment remains on disk.
    pub fn assert_drained_and_compacted(&mut self) {
        self.advance_clock(5 * SECOND);
        let ChannelStats { depth, in_flight, deferred, counters, .. } =
            self.collect_channel_stats();
        assert_eq!((depth, in_flight, deferred, counters.lost), (0, 0, 0, 0));
        assert!(self.sum_file_sizes(".log") + self.sum_file_sizes(".spare") < SEGMENT_BYTES.into());
    }
}

/// Creates a query for all messages of `channel`, or of the topic.
pub fn create_query(channel: Option<&str>) -> SearchQuery {
    SearchQuery {
        channel: channel.map(str::to_owned),
        id: None,
        timestamps: 0..=u64::MAX,
        filter: Filter::new(&[]).unwrap(),
        state: None,
        origin: None,
        limit: usize::MAX,
    }
}

fn open_topic(directory: &Directory, desired: &DesiredTopic, rng: &mut Rng, now: Now) -> Topic {
    let quota = Arc::new(Quota::new(u64::MAX));
    let config = TopicConfig {
        quota,
        memory: Arc::new(nsq_memory::MemoryBudget::unlimited()),
        deferred_quota: Arc::new(DeferredQuota::new(
            MAX_DEFERRED,
            &nsq_memory::MemoryBudget::unlimited(),
        )),
        segment_bytes: SEGMENT_BYTES,
        is_ephemeral: false,
        is_clustered: false,
        seed: rng.u64(..),
    };
    let mut topic = Topic::open(directory.clone(), config, now).unwrap();
    topic.reconcile(desired, now).unwrap();
    topic
}
