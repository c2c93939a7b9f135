//! Moves one channel's messages from a dead-letter topic back to that channel.

mod found_ids;
mod search;

use nsq_log::QuotaPolicy;
use nsq_memory::MemoryPressure;
use nsq_protocol::Bodies;
pub use search::Redrive;
use search::{REDRIVE_DELAY, RedriveStep};

use super::dead_letters::DeadLetter;
use crate::block::{Header, TargetCursors};
use crate::cursor::RedriveLedger;
use crate::topic::block_writer::Stage;
use crate::{DeadLetterBatch, MessageRange, Now, PublishError, Topic};

/// Why a redrive stopped. It keeps the changes of earlier batches.
#[derive(Debug, thiserror::Error)]
pub enum RedriveError {
    /// No further dead letter can be recorded as redriven singly.
    #[error("{}", RedriveLedger::describe_limit())]
    LedgerFull,
    /// The log cannot be read, or too many delayed messages are in memory.
    #[error(transparent)]
    Topic(#[from] PublishError),
}

impl Topic {
    /// Starts a search of this topic for the dead letters from `channel` of `topic`. `only_id`
    /// restricts it to one message, by its current or its original id.
    pub fn begin_redrive(&mut self, topic: &str, channel: &str, only_id: Option<u64>) -> Redrive {
        self.cursors.iter_mut().for_each(|queue| queue.cursor_mut().restart_search());
        Redrive::new(&self.cursors, self.log.end(), topic, channel, only_id)
    }

    /// Returns the next batch of `redrive`, which may be empty, or `None` once the search is complete.
    pub fn read_redrive_batch(
        &mut self,
        redrive: &mut Redrive,
        now: Now,
    ) -> Result<Option<DeadLetterBatch>, RedriveError> {
        if redrive.needs_ledger_capacity() && !self.cursors.redrives().can_insert(1) {
            return Err(RedriveError::LedgerFull);
        }
        let result = self.update_cursors(now, |topic| {
            let mut batch = DeadLetterBatch::default();
            let step = redrive.run_step(&mut topic.cursors, &mut topic.log, &mut batch, now)?;
            // The search and the batch refer to entries by key, which a spill invalidates.
            let needs_keys = matches!(step, RedriveStep::LoadedRun | RedriveStep::Searched);
            let unpin_time = if needs_keys { now.monotonic + REDRIVE_DELAY } else { 0 };
            for queue in topic.cursors.iter_mut() {
                queue.cursor_mut().pin_delayed_entries(unpin_time);
            }
            if let RedriveStep::LoadedRun | RedriveStep::Defragmented = step {
                topic.check_can_defer(MemoryPressure::Moderate)?;
            }
            Ok::<_, PublishError>((step != RedriveStep::Complete).then_some(batch))
        });
        Ok(result?)
    }

    /// Adds the messages of `batch` to `channel` alone, under their original ids. Returns false if
    /// there is no such channel.
    pub fn restore_dead_letters(
        &mut self,
        channel: &str,
        batch: &DeadLetterBatch,
        now: Now,
    ) -> Result<bool, PublishError> {
        let Some(id) = self.cursors.find_id(channel) else { return Ok(false) };
        self.append(batch.bytes(), QuotaPolicy::Enforce, now, |writer| {
            for DeadLetter { origin, encoded_body } in batch.messages() {
                let messages = MessageRange {
                    first_id: origin.id,
                    timestamp: now.wall,
                    ..MessageRange::default()
                };
                let header =
                    Header { targets: TargetCursors::Only(vec![id]), ..Header::new(messages) };
                writer.write(header, Stage::HasTargets, &[Bodies(encoded_body)]);
            }
        })?;
        if let Some(channel) = self.cursors.get_channel_mut(id) {
            channel.metrics_mut().counters_mut().redriven += batch.count();
        }
        Ok(true)
    }
}
