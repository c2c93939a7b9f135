use nsq_log::{AppendError, Position, QuotaPolicy};
use nsq_memory::{MemoryBudget, MemoryLimitExceeded, MemoryPressure};
use nsq_settings::{Deduplicate, TopicSettings};

use super::block_writer::{AppendCounts, BlockWriter, CursorFilter, FanOut};
use crate::block::BLOCK_OVERHEAD_BYTES;
use crate::cursor_set::CursorSet;
use crate::dedup_window::DedupWindow;
use crate::topic_log::TopicLog;
use crate::{NEVER, Nanos, TOPIC_CURSOR};

/// The extra memory that each deduplication key needs while its table is resized or saved.
const PEAK_BYTES_PER_KEY: usize = 64;

/// Writes messages to the log: drops duplicates, and decides which cursors receive the rest.
///
/// An append that fails records no deduplication key and changes no counter.
#[derive(Debug, Default)]
pub(super) struct Appender {
    fan_out: FanOut,
    deduplicate: Option<Deduplicate>,
    dedup_window: DedupWindow,
    counters: DedupCounters,
}

/// The deduplication counters of [`crate::TopicStats`].
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct DedupCounters {
    pub duplicates: u64,
    pub keyless: u64,
    pub evicted_keys: u64,
}

/// The parameters of one append.
#[derive(Clone, Copy)]
pub(super) struct AppendRequest {
    /// The approximate size of the bodies.
    pub bytes: usize,
    pub policy: QuotaPolicy,
    pub now: Nanos,
}

impl Appender {
    /// Creates an appender without targets. [`Self::configure`] must precede the first append.
    pub fn new(dedup_window: DedupWindow) -> Self {
        Self { dedup_window, ..Self::default() }
    }

    /// The deduplication counters.
    pub fn counters(&self) -> DedupCounters {
        self.counters
    }

    /// The recent deduplication keys.
    pub fn dedup_window(&self) -> &DedupWindow {
        &self.dedup_window
    }

    /// The recent deduplication keys, for recovery, checkpoints and handoff.
    pub fn dedup_window_mut(&mut self) -> &mut DedupWindow {
        &mut self.dedup_window
    }

    /// Targets the channels that are not orphaned, or the topic cursor if there is none or the
    /// topic is paused.
    pub fn configure(&mut self, settings: &TopicSettings, is_paused: bool, cursors: &CursorSet) {
        let (mut target_ids, mut filters) = (Vec::new(), Vec::new());
        for channel in
            cursors.iter_channels().filter(|channel| !is_paused && !channel.is_orphaned())
        {
            let cursor_id = channel.cursor().id();
            target_ids.push(cursor_id);
            filters
                .extend(channel.filter().cloned().map(|filter| CursorFilter { cursor_id, filter }));
        }
        if target_ids.is_empty() {
            target_ids.push(TOPIC_CURSOR);
        }
        let targets = cursors.encode_targets(target_ids.clone());
        self.fan_out =
            FanOut { targets, target_ids, filters, is_retained: settings.retention.is_some() };
        self.deduplicate = settings.deduplicate.clone();
    }

    /// Fails if `memory` is too low for more keys. Evicting keys instead would admit duplicates.
    pub fn check_memory(&self, memory: &MemoryBudget) -> Result<(), MemoryLimitExceeded> {
        let key_count = self.dedup_window.key_count();
        let can_grow = self
            .deduplicate
            .as_ref()
            .is_some_and(|settings| key_count < settings.max_keys as usize);
        let is_memory_low = || {
            (self.dedup_window.is_nearly_full() && memory.has_reached(MemoryPressure::Moderate))
                || !memory.can_allocate(key_count * PEAK_BYTES_PER_KEY)
        };
        if can_grow && key_count > 0 && is_memory_low() {
            Err(memory.create_error())
        } else {
            Ok(())
        }
    }

    /// Writes the blocks that `fill` adds with one system call, and returns their position. It
    /// counts the filtered messages in `cursors`, but does not add the blocks to them.
    pub fn append(
        &mut self,
        AppendRequest { bytes, policy, now }: AppendRequest,
        log: &mut TopicLog,
        cursors: &mut CursorSet,
        fill: impl FnOnce(&mut BlockWriter),
    ) -> Result<Position, AppendError> {
        self.expire_keys(now);
        let (old_end_number, mut counts) =
            (self.dedup_window.end_number(), AppendCounts::default());
        let result = log.append(bytes + BLOCK_OVERHEAD_BYTES, policy, |records| {
            fill(&mut BlockWriter {
                records,
                fan_out: &self.fan_out,
                dedup_key: self.deduplicate.as_ref().map(|settings| &settings.key),
                dedup_window: &mut self.dedup_window,
                counts: &mut counts,
                now,
            });
        });
        let position = result.inspect_err(|_| self.dedup_window.truncate(old_end_number))?;
        self.counters.duplicates += counts.duplicates;
        self.counters.keyless += counts.keyless;
        for (entry, filtered_count) in self.fan_out.filters.iter().zip(counts.filtered) {
            if let Some(channel) = cursors.get_channel_mut(entry.cursor_id) {
                channel.metrics_mut().counters_mut().filtered += filtered_count;
            }
        }
        Ok(position)
    }

    /// Removes the keys that are older than the window or beyond `maxKeys`. Returns the delay after
    /// which the next key expires.
    pub fn expire_keys(&mut self, now: Nanos) -> Nanos {
        let Some(settings) = &self.deduplicate else {
            self.dedup_window.expire(NEVER);
            return NEVER;
        };
        let window = settings.window.nanos();
        self.dedup_window.expire(now.saturating_sub(window));
        while self.dedup_window.key_count() > settings.max_keys as usize {
            self.dedup_window.pop_oldest();
            self.counters.evicted_keys += 1;
        }
        self.dedup_window.oldest_time().map_or(NEVER, |time| (time + window).saturating_sub(now))
    }
}

#[cfg(test)]
mod tests {
    use nsq_protocol::Bodies;
    use serde_json::json;

    use super::super::block_writer::Stage;
    use super::*;
    use crate::block::{Header, TargetCursors};
    use crate::test_support::{NOW, create_log, create_memory_budget, encode_bodies};

    /// Appends `bodies` to a new log, and returns the headers of the blocks.
    fn append_bodies(
        appender: &mut Appender,
        cursors: &mut CursorSet,
        bodies: &[&str],
    ) -> Vec<Header> {
        let (mut log, encoded, mut headers) = (create_log(), encode_bodies(bodies), Vec::new());
        let request = AppendRequest {
            bytes: encoded.len(),
            policy: QuotaPolicy::Enforce,
            now: NOW.monotonic,
        };
        let result = appender.append(request, &mut log, cursors, |writer| {
            writer.write(Header::default(), Stage::NeedsDeduplication, &[Bodies(&encoded)]);
        });
        let (mut position, end) = (result.unwrap(), log.end());
        while let Some(block) = log.read_next(position, end).unwrap() {
            position = block.record.end();
            headers.push(block.header);
        }
        headers
    }

    #[test]
    fn duplicate_uses_an_id_and_splits_the_block() {
        let (mut appender, mut cursors) =
            (Appender::default(), CursorSet::new(0, create_memory_budget()));
        let settings = json!({ "deduplicate": { "key": "/n", "window": "1m" } });
        appender.configure(&serde_json::from_value(settings).unwrap(), false, &cursors);
        let headers = append_bodies(
            &mut appender,
            &mut cursors,
            &[r#"{"n":1}"#, r#"{"n":1}"#, r#"{"n":2}"#, "{}"],
        );
        let ranges: Vec<_> = headers
            .iter()
            .map(|header| header.messages.first_id..header.messages.end_id())
            .collect();
        assert_eq!(ranges, [0..1, 2..4]);
        assert_eq!((appender.counters().duplicates, appender.counters().keyless), (1, 1));
    }

    #[test]
    fn paused_topic_targets_its_own_cursor() {
        let (mut appender, mut cursors) =
            (Appender::default(), CursorSet::new(0, create_memory_budget()));
        cursors.get_or_create_channel("work");
        for (is_paused, expected) in
            [(false, TargetCursors::AllChannels), (true, TargetCursors::Only(vec![TOPIC_CURSOR]))]
        {
            appender.configure(&TopicSettings::default(), is_paused, &cursors);
            assert_eq!(append_bodies(&mut appender, &mut cursors, &["a"])[0].targets, expected);
        }
    }
}
