//! Topics and channels, without sockets, threads or clocks.
//!
//! A [`Topic`] is one log. A channel is a cursor in that log plus its consumers. Callers pass the
//! time in, collect output with the `poll_*` methods, and call [`Topic::advance_time`] at
//! [`Topic::deadline`]. All work is done on ranges of messages, not on single messages.
//!
//! | Module | Job |
//! | --- | --- |
//! | `topic` | The public API, which coordinates the rest; appends, checkpoints and compaction |
//! | `handoff` | Transfers messages to a hub |
//! | `cursor_set`, `queue` | A topic's channels and its three internal cursors |
//! | `channel` | Delivers a cursor's messages to consumers, and applies FIN and REQ |
//! | `prefetch` | Consumes from a hub on behalf of local clients |
//! | `cursor` | The messages that one reader of the log has not finished, by priority if it has one |
//! | `ordering` | Delivers by key or in sorted order |
//! | `topic_log`, `block`, `range` | The log and its records |

mod block;
mod channel;
mod clock_shift;
mod cursor;
mod cursor_set;
mod dedup_window;
mod desired;
mod due;
mod duration_histogram;
#[cfg(test)]
mod golden_tests;
mod handoff;
mod latency;
mod lease;
mod ordering;
mod origin;
mod peer_conversions;
mod prefetch;
mod queue;
mod range;
mod routing;
mod stats;
#[cfg(test)]
mod test_support;
mod topic;
mod topic_log;
mod waker_slot;

pub use channel::{ConsumerKey, ConsumerKind, ConsumerOptions};
pub use desired::{DesiredChannel, DesiredTopic};
pub use duration_histogram::{DurationHistogram, to_seconds};
pub use handoff::{HubLink, LinkPriority};
pub use latency::LatencyHistogram;
pub use lease::Lease;
pub use origin::Origin;
pub use prefetch::UpstreamKey;
pub use range::{MessageRange, SharedDisconnect};
pub use routing::{AcceptedSenders, HandoffTarget, Route, Routing};
pub use stats::{ChannelCounters, ChannelStats, ConsumerStats, TopicStats};
pub use topic::{
    DeadLetterBatch, DeferredQuota, EditError, ImportedMessage, OriginCounts, PageToken,
    PendingFlush, PublishError, ReceiveError, Redrive, RedriveError, SearchMatch, SearchQuery,
    Topic, TopicConfig,
};

/// A time since the Unix epoch, or a duration, in nanoseconds.
pub type Nanos = u64;

/// One millisecond.
pub const MILLISECOND: Nanos = 1_000_000;
/// One second.
pub const SECOND: Nanos = 1000 * MILLISECOND;
/// The deadline of a timer that is not set.
pub const NEVER: Nanos = Nanos::MAX;

/// The current time on both clocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Now {
    /// The system clock, which gives messages their timestamps and may jump.
    pub wall: Nanos,
    /// Starts at the system clock's time and never jumps. Deadlines and due times use it.
    pub monotonic: Nanos,
}

/// Identifies a cursor in block headers and checkpoints. An id is never reused.
type CursorId = u32;

/// Holds the messages that are published while the topic is paused or has no channel.
const TOPIC_CURSOR: CursorId = 0;

/// Holds the messages that another broker must fan out to the channels.
const INGRESS_CURSOR: CursorId = 1;

/// Holds the messages that `retention` keeps. It is truncated by age and size.
const RETENTION_CURSOR: CursorId = 2;

/// The lowest id of a channel's cursor. Lower ids are internal cursors.
const FIRST_CHANNEL_CURSOR: CursorId = 3;
