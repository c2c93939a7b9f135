//! The state that the broker keeps for a topic outside `nsq-queue`. None of it is stored.

use nsq_peer::{RejectReason, Totals};
use nsq_queue::{ChannelStats, Nanos, SECOND, TopicStats};
use nsq_settings::Acks;

use super::TopicHandle;
use crate::worker::hub_rejections::HubRejections;
use crate::worker::reported_totals::ReportedTotals;

/// The default of nsqlookupd's `--tombstone-lifetime`.
const TOMBSTONE_LIFETIME: Nanos = 45 * SECOND;

#[derive(Debug, Default)]
pub(super) struct TopicMetadata {
    acks: Option<Acks>,
    hub_rejections: HubRejections,
    /// On the monotonic clock.
    tombstone_expiry_time: Option<Nanos>,
    discarded_count: u64,
    reported_totals: ReportedTotals,
}

impl TopicHandle {
    pub(super) fn set_acks(&self, acks: Option<Acks>) {
        self.metadata.lock().acks = acks;
    }

    /// The durability that a publish waits for. It is the strongest level until the planner sets one.
    pub fn acks(&self) -> Acks {
        self.metadata.lock().acks.unwrap_or(Acks::Hub)
    }

    /// Records a hub's reply to a handoff, which is an acknowledgement if `rejection` is `None`.
    pub fn record_handoff_reply(&self, rejection: Option<RejectReason>) {
        self.metadata.lock().hub_rejections.record_reply(rejection, self.clock.now().monotonic);
    }

    /// Returns the reason of the last rejected handoff, unless a later one was acknowledged.
    pub fn find_last_hub_rejection(&self) -> Option<RejectReason> {
        self.metadata.lock().hub_rejections.last_reason().cloned()
    }

    /// Returns the limit for which hubs continue to reject the topic's handoffs.
    pub fn find_hub_limit(&self) -> Option<RejectReason> {
        self.metadata.lock().hub_rejections.find_limit(self.clock.now().monotonic).cloned()
    }

    /// Hides this broker from lookups of the topic for [`TOMBSTONE_LIFETIME`].
    pub fn set_tombstone(&self) {
        let expiry_time = self.clock.now().monotonic + TOMBSTONE_LIFETIME;
        self.metadata.lock().tombstone_expiry_time = Some(expiry_time);
    }

    /// Whether the last [`Self::set_tombstone`] is still in effect.
    pub fn is_tombstoned(&self) -> bool {
        let expiry_time = self.metadata.lock().tombstone_expiry_time;
        expiry_time.is_some_and(|time| time > self.clock.now().monotonic)
    }

    /// Counts messages that an ephemeral topic discarded because its quota was exhausted.
    pub fn record_discarded(&self, message_count: u64) {
        self.metadata.lock().discarded_count += message_count;
    }

    /// The sum of all calls to [`Self::record_discarded`].
    pub fn discarded_count(&self) -> u64 {
        self.metadata.lock().discarded_count
    }

    /// On a hub, adds the messages published to its sidecars to the count in its `local` stats.
    pub fn sum_published(&self, local: &TopicStats) -> u64 {
        local.published + self.metadata.lock().reported_totals.published_count()
    }

    /// On a hub, adds a channel's messages finished at its sidecars to the count in `local`.
    pub fn sum_finished(&self, local: &ChannelStats) -> u64 {
        local.counters.finished + self.metadata.lock().reported_totals.finished_count(&local.name)
    }

    /// On a sidecar, returns the increase of the counts since the last call, if there is any.
    pub fn take_unreported_totals(&self) -> Option<Totals> {
        let stats = self.collect_stats()?;
        let finished =
            stats.channels.into_iter().map(|channel| (channel.name, channel.counters.finished));
        let current = Totals { published: stats.published, finished: finished.collect() };
        self.metadata.lock().reported_totals.take_delta(current)
    }

    /// On a hub, adds the increase that a sidecar has reported.
    pub fn add_reported_totals(&self, delta: &Totals) {
        if let Some(stats) = self.collect_stats() {
            let channels = stats.channels.into_iter().map(|channel| channel.name);
            self.metadata.lock().reported_totals.add_delta(delta, channels);
        }
    }
}
