//! Counts the unfinished messages of a dead-letter topic by the channel in which they failed.
//!
//! It scans the log in bounded steps, and only after the topic has changed.

use std::collections::BTreeMap;
use std::io;
use std::ops::ControlFlow;

use nsq_log::Position;
use nsq_settings::Filter;

use super::search::Holder;
use crate::{NEVER, Now, PageToken, SearchQuery, Topic};

/// These bound the pause that one step causes.
const MAX_MESSAGES_PER_STEP: usize = 4096;
const MAX_SEGMENTS_PER_STEP: usize = 2;

/// Message counts by the names of the original topic and channel.
pub type OriginCounts = BTreeMap<(String, String), u64>;

/// The results of the last scan, and the progress of the next.
#[derive(Debug, Default)]
pub(super) struct DeadLetterCounter {
    counts: OriginCounts,
    /// The end of the log and the number of unfinished copies when the latest scan began.
    scanned_version: (Position, u64),
    /// Where the current scan continues, if there is one.
    next_token: Option<PageToken>,
    partial_counts: OriginCounts,
}

impl Topic {
    /// Runs one step of the scan, and returns the latest counts. They lag behind if the topic has
    /// more than a few thousand messages.
    pub fn count_dead_letters(&mut self, now: Now) -> OriginCounts {
        let queues = self.cursors.iter().filter(|queue| !queue.is_retention());
        let copy_counts = queues.map(|queue| {
            let in_flight_count: u64 = queue.iter_in_flight().map(|range| range.count()).sum();
            (self.count_waiting(queue.id()) + in_flight_count)
                .saturating_sub(queue.cursor().annotations().tombstones.count())
        });
        let version = (self.log.end(), copy_counts.sum());
        let mut counter = self.dead_letter_counter.take().unwrap_or_default();
        if version.1 == 0 {
            return OriginCounts::new();
        }
        if counter.next_token.is_none() && counter.scanned_version != version {
            (counter.scanned_version, counter.next_token) = (version, Some(PageToken::default()));
        }
        if counter.next_token.is_some() {
            // Maintenance closes the segments again.
            self.timers.schedule_periodic_maintenance(now.monotonic);
            if let Err(error) = self.scan_origins(&mut counter, now) {
                tracing::debug!(%error, "cannot count dead letters; retrying");
                return OriginCounts::new();
            }
        }
        let mut counts = counter.counts.clone();
        for (origin, partial_count) in &counter.partial_counts {
            let count = counts.entry(origin.clone()).or_default();
            *count = (*count).max(*partial_count);
        }
        self.dead_letter_counter = Some(counter);
        counts
    }

    fn scan_origins(&mut self, counter: &mut DeadLetterCounter, now: Now) -> io::Result<()> {
        let query = SearchQuery {
            channel: None,
            id: None,
            timestamps: 0..=NEVER,
            filter: Filter::new(&[]).expect("an empty filter is valid"),
            state: None,
            origin: None,
            limit: usize::MAX,
        };
        let mut message_count = 0;
        for _ in 0..MAX_SEGMENTS_PER_STEP {
            let Some(token) = counter.next_token else { break };
            counter.next_token = self.search_segment(&query, token, now, |message| {
                message_count += 1;
                if message_count > MAX_MESSAGES_PER_STEP {
                    return ControlFlow::Break(());
                }
                if let Some(origin) = &message.header.origin
                    && message.entries.iter().any(|entry| entry.holder != Holder::Retention)
                {
                    let names = (origin.topic.clone(), origin.channel.clone());
                    *counter.partial_counts.entry(names).or_default() += 1;
                }
                ControlFlow::Continue(())
            })?;
        }
        if counter.next_token.is_none() {
            counter.counts = std::mem::take(&mut counter.partial_counts);
        }
        Ok(())
    }
}
