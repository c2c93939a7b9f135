//! The parameters of a load.

use std::time::Duration;

/// The highest RDY count that NSQ accepts by default.
pub const MAX_RDY_COUNT: u32 = 2500;

/// The command or HTTP endpoint used to publish.
#[derive(Clone, Copy, PartialEq)]
pub enum PublishMethod {
    Pub,
    Dpub(Duration),
    /// MPUB, with the number of messages per command.
    Mpub(usize),
    HttpPub,
    HttpMpub(usize),
}

impl PublishMethod {
    /// Returns the number of messages per command.
    pub fn batch_size(self) -> usize {
        if let Self::Mpub(count) | Self::HttpMpub(count) = self { count } else { 1 }
    }

    /// Returns whether this method uses the HTTP API.
    pub fn is_http(self) -> bool {
        matches!(self, Self::HttpPub | Self::HttpMpub(_))
    }
}

/// The topic or channel setting that a workload exercises.
#[derive(Clone, Copy, PartialEq)]
pub enum Setting {
    Ordering,
    /// Pseudo-random priorities, of which there are this many.
    Priority(u8),
    Deduplication,
    /// A filter that passes every second message.
    Filter,
    /// Retry backoff, which starts at 100 ms.
    Retry,
    /// A limit in messages per second.
    RateLimit(u32),
    MaxInFlight(u32),
}

/// The load on each topic.
#[derive(Clone, Copy, PartialEq)]
pub struct Workload {
    pub method: PublishMethod,
    pub body_len: usize,
    pub producers: usize,
    /// The maximum number of unacknowledged commands per producer. Must be 1 over HTTP.
    pub pipeline: u64,
    /// The maximum number of messages by which producers may lead the slowest channel.
    pub outstanding: u64,
    pub channels: usize,
    /// How often each message is requeued before it is finished.
    pub requeues: u16,
    pub setting: Option<Setting>,
}

impl Workload {
    /// One producer that pipelines MPUBs of 100, and one channel.
    pub const END_TO_END: Self = Self {
        method: PublishMethod::Mpub(100),
        body_len: 200,
        producers: 1,
        pipeline: u64::MAX,
        // This keeps Go nsqd within its memory queue, where it is fastest.
        outstanding: 8000,
        channels: 1,
        requeues: 0,
        setting: None,
    };
}

/// Returns the name of the topic with this index.
pub fn format_topic_name(index: usize) -> String {
    format!("topic-{index}")
}

/// Returns the name of the channel with this index.
pub fn format_channel_name(index: usize) -> String {
    format!("channel-{index}")
}
