use nsq_peer::Outcome;

use super::in_flight_set::{Delivery, Owner};
use crate::latency::LatencyWindow;
use crate::{ChannelCounters, DurationHistogram, LatencyHistogram, Nanos, Now};

/// A channel's counters and histograms. They are not checkpointed.
#[derive(Debug, Default)]
pub(crate) struct ChannelMetrics {
    /// For log lines.
    channel_name: String,
    counters: ChannelCounters,
    finish_times: DurationHistogram,
    /// `None` until [`Self::enable_latency`].
    latency: Option<LatencyWindow>,
}

/// Logs that `count` messages could not be read. `channel` is `None` for an internal cursor.
pub(crate) fn log_lost_messages(channel: Option<&str>, count: u64) {
    if count > 0 {
        tracing::error!(
            channel,
            messages = count,
            "lost messages: their part of the log is corrupt or missing"
        );
    }
}

impl ChannelMetrics {
    pub(super) fn new(channel_name: &str) -> Self {
        Self { channel_name: channel_name.to_owned(), ..Self::default() }
    }

    /// The counters.
    pub fn counters(&self) -> ChannelCounters {
        self.counters
    }

    /// The counters, to increment them.
    pub fn counters_mut(&mut self) -> &mut ChannelCounters {
        &mut self.counters
    }

    /// The durations from publish to FIN of messages in the local log.
    pub fn finish_times(&self) -> DurationHistogram {
        self.finish_times
    }

    /// Counts and logs `count` messages that could not be read.
    pub fn record_lost(&mut self, count: u64) {
        self.counters.lost += count;
        log_lost_messages(Some(&self.channel_name), count);
    }

    /// Starts to record the latency of clients' FINs over a sliding `window`, unless it has already.
    pub fn enable_latency(&mut self, window: Nanos) {
        self.latency.get_or_insert_with(|| LatencyWindow::new(window));
    }

    /// Returns the latencies of the current window.
    pub fn collect_latency(&self, now: Now) -> LatencyHistogram {
        self.latency.as_ref().map(|latency| latency.collect_histogram(now)).unwrap_or_default()
    }

    /// Records the durations of a finished delivery. `is_client` says whether a client finished it.
    pub(super) fn record_finish_time(&mut self, delivery: &Delivery, is_client: bool, now: Now) {
        let (timestamp, count) = (delivery.messages.timestamp, delivery.messages.count.into());
        if let Some(latency) = self.latency.as_mut().filter(|_| is_client) {
            latency.record(timestamp, count, now);
        }
        if let Owner::Local(_) = delivery.owner {
            self.finish_times.record(now.wall.saturating_sub(timestamp), count);
        }
    }

    /// Counts the end of a delivery. The outcome of a message that a hub owns is counted there.
    pub(super) fn record_outcome(&mut self, delivery: &Delivery, outcome: Outcome) {
        let counter = match (delivery.owner, outcome) {
            (_, Outcome::Unused) | (Owner::HandedOff { .. }, _) => return,
            (Owner::Upstream { .. }, _) => &mut self.counters.prefetched,
            (_, Outcome::Finished) => &mut self.counters.finished,
            (_, Outcome::Requeued { .. }) => &mut self.counters.requeued,
            (_, Outcome::TimedOut) => &mut self.counters.timed_out,
            (_, Outcome::Disconnected | Outcome::DisconnectedWithOthers) => return,
        };
        *counter += u64::from(delivery.messages.count);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SECOND;
    use crate::test_support::{NOW, create_range};

    #[test]
    fn prefetched_messages_count_only_in_prefetched_and_latency() {
        let (messages, owner) = (create_range(0, 3).messages, Owner::Upstream { id: 1 });
        let delivery =
            Delivery { messages, owner, delivery_time: 0, deadline: 0, is_unsolicited: false };
        let mut metrics = ChannelMetrics::new("work");
        metrics.enable_latency(SECOND);
        metrics.record_outcome(&delivery, Outcome::Unused);
        metrics.record_outcome(&delivery, Outcome::Finished);
        metrics.record_finish_time(&delivery, true, NOW);
        assert_eq!(metrics.counters(), ChannelCounters { prefetched: 3, ..Default::default() });
        assert_eq!(metrics.collect_latency(NOW).count(), 3);
        assert!(metrics.finish_times().iter_cumulative_counts().all(|(_, count)| count == 0));
    }
}
