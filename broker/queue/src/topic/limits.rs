//! Enforces a topic's `limits` setting.

use std::io;

use nsq_settings::{Limits, Size, TopicSettings, WhenFull};

use super::PublishError;
use crate::channel::Channel;
use crate::cursor_set::CursorSet;
use crate::queue::Queue;
use crate::topic_log::TopicLog;
use crate::{NEVER, Nanos, Now};

/// Applies the limits in `settings` to each of `cursors`.
pub(super) struct LimitEnforcer<'a> {
    pub settings: &'a TopicSettings,
    pub cursors: &'a mut CursorSet,
    pub log: &'a mut TopicLog,
    /// Counts the messages that are dropped from internal cursors.
    pub dropped_count: &'a mut u64,
}

impl LimitEnforcer<'_> {
    /// With `whenFull: Refuse`, fails if any queue is at a limit.
    pub fn check(self, now: Now) -> Result<(), PublishError> {
        let Some((channel, limit)) = self.find_full_queue(now)? else { return Ok(()) };
        let queue = channel.map_or("its own queue".to_owned(), |name| format!("channel {name}"));
        Err(PublishError::AtLimit { queue, limit })
    }

    /// With `whenFull: Refuse`, finds the first queue that is at a limit. Returns its name if it is
    /// a channel, and the name of the setting.
    pub fn find_full_queue(self, now: Now) -> io::Result<Option<(Option<String>, &'static str)>> {
        let Some(limits) = get_limits(self.settings, WhenFull::Refuse) else { return Ok(None) };
        for queue in iter_limited(self.cursors) {
            let cursor = queue.cursor_mut();
            let limit =
                if limits.max_size.is_some_and(|Size(bytes)| cursor.waiting_bytes() >= bytes) {
                    "maxSize"
                } else if let Some(cutoff_time) = get_cutoff_time(limits, now)
                    && cursor
                        .read_oldest_timestamp(self.log)?
                        .is_some_and(|oldest| oldest < cutoff_time)
                {
                    "maxAge"
                } else {
                    continue;
                };
            return Ok(Some((queue.name().map(str::to_owned), limit)));
        }
        Ok(None)
    }

    /// With `whenFull: DropOldest`, drops the messages beyond `maxSize`.
    pub fn drop_excess(self) {
        let limits = get_limits(self.settings, WhenFull::DropOldest);
        let Some(Size(max_bytes)) = limits.and_then(|limits| limits.max_size) else { return };
        for queue in iter_limited(self.cursors) {
            match queue.cursor_mut().drop_excess(max_bytes, self.log) {
                Ok(count) => *select_counter(queue, self.dropped_count) += count,
                Err(error) => tracing::warn!(
                    %error, channel = queue.name(), max_bytes, "failed to drop the messages beyond limits.maxSize"
                ),
            }
        }
    }

    /// With `whenFull: DropOldest`, drops the messages beyond `maxAge`. Returns the delay after
    /// which more may expire.
    pub fn drop_expired(self, now: Now) -> io::Result<Nanos> {
        let limits = get_limits(self.settings, WhenFull::DropOldest);
        let Some(cutoff_time) = limits.and_then(|limits| get_cutoff_time(limits, now)) else {
            return Ok(NEVER);
        };
        let mut delay = NEVER;
        for queue in iter_limited(self.cursors) {
            let count = queue.cursor_mut().drop_expired(cutoff_time, self.log)?;
            *select_counter(queue, self.dropped_count) += count;
            let cursor = queue.cursor_mut();
            if let Some(oldest) = cursor.read_oldest_timestamp(self.log)? {
                delay = delay.min(oldest.saturating_sub(cutoff_time));
            }
            delay =
                delay.min(cursor.delay_queue().find_next_due_time().saturating_sub(now.monotonic));
        }
        Ok(delay)
    }
}

fn get_limits(settings: &TopicSettings, when_full: WhenFull) -> Option<&Limits> {
    settings.limits.as_ref().filter(|limits| limits.when_full == when_full)
}

fn get_cutoff_time(limits: &Limits, now: Now) -> Option<Nanos> {
    limits.max_age.as_ref().map(|max_age| now.wall.saturating_sub(max_age.nanos()))
}

fn iter_limited(cursors: &mut CursorSet) -> impl Iterator<Item = &mut Queue> {
    cursors.iter_mut().filter(|queue| {
        !queue.is_retention()
            && !queue.is_ephemeral()
            && !queue.as_channel().is_some_and(Channel::is_orphaned)
    })
}

/// Returns the counter for messages that are dropped from `queue`.
fn select_counter<'a>(queue: &'a mut Queue, topic_counter: &'a mut u64) -> &'a mut u64 {
    queue
        .as_channel_mut()
        .map_or(topic_counter, |channel| &mut channel.metrics_mut().counters_mut().dropped)
}
