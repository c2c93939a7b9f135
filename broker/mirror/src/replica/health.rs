//! What a replica knows about the errors and the stalls of its disk.

use std::time::Duration;

use tokio::time::Instant;

/// The errors since the files were last reconciled, and the fsyncs in progress.
#[derive(Debug, Default)]
pub(crate) struct Health {
    has_error: bool,
    has_read_error: bool,
    pending_sync_count: usize,
    /// Since when an fsync has been pending and none has completed.
    stall_start_time: Option<Instant>,
}

impl Health {
    pub fn has_error(&self) -> bool {
        self.has_error
    }

    pub fn has_read_error(&self) -> bool {
        self.has_read_error
    }

    pub fn record_error(&mut self) {
        self.has_error = true;
    }

    pub fn record_read_error(&mut self) {
        (self.has_error, self.has_read_error) = (true, true);
    }

    pub fn clear_errors(&mut self) {
        (self.has_error, self.has_read_error) = (false, false);
    }

    pub fn begin_sync(&mut self) {
        self.pending_sync_count += 1;
        self.stall_start_time.get_or_insert_with(Instant::now);
    }

    pub fn end_sync(&mut self) {
        self.pending_sync_count -= 1;
        self.stall_start_time = (self.pending_sync_count > 0).then(Instant::now);
    }

    /// Returns for how long an fsync has been pending while none has completed.
    pub fn measure_sync_stall(&self) -> Duration {
        self.stall_start_time.map_or(Duration::ZERO, |time| time.elapsed())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn stall_lasts_while_a_sync_is_pending_and_none_completes() {
        let (mut health, step) = (Health::default(), Duration::from_secs(1));
        let steps = [
            (Health::begin_sync as fn(&mut Health), 1),
            (Health::begin_sync, 2),
            (Health::end_sync, 1),
            (Health::end_sync, 0),
            (Health::begin_sync, 1),
        ];
        for (update, expected_step_count) in steps {
            update(&mut health);
            tokio::time::advance(step).await;
            assert_eq!(health.measure_sync_stall(), expected_step_count * step);
        }
    }
}
