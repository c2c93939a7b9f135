//! Keeps the files' summaries current and stored, and slowly verifies the records that they cover.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use crate::frame::FileId;
use crate::json_file::{is_json_file, is_valid_json};
use crate::path::parse_segment_number;
use crate::replica::{Replica, Role};
use crate::tree::{FileState, Tick};

/// Most segments of a busy topic are freed within this time, and are never read.
const ROUND_INTERVAL: Duration = Duration::from_secs(2);

/// The new data that a round reads: 128 MiB/s, which is a few percent of a core.
const MAX_SCAN_BYTES: u64 = 256 << 20;

/// The old data that a round verifies: 4 MiB/s, or 100 GB in 7 hours.
const MAX_VERIFY_BYTES: u64 = 8 << 20;

/// A file costs at least as much as reading this many bytes.
const MIN_FILE_BYTES: u64 = 32 << 10;

/// A verification pass starts at most once a minute.
const ROUNDS_PER_PASS: u64 = 30;

/// A changed index is stored every 10 s.
const ROUNDS_PER_INDEX: u64 = 5;

#[derive(Clone, Copy, Debug, Default)]
struct Scrubber {
    round_count: u64,
    /// The start of the previous round.
    previous_tick: Tick,
    /// The next file of the verification pass, if one is in progress.
    next_verified_id: Option<FileId>,
}

/// Runs the scrubber until it is dropped.
pub(crate) async fn run_scrubber(replica: &Arc<Replica>) {
    let mut scrubber = Scrubber::default();
    loop {
        tokio::time::sleep(ROUND_INTERVAL).await;
        let round = replica.run_blocking(move |replica| Ok(scrubber.run_round(replica)));
        scrubber = round.await.unwrap_or(scrubber);
    }
}

impl Scrubber {
    fn run_round(mut self, replica: &Arc<Replica>) -> Self {
        let start_tick = replica.lock_state().tree.advance_tick();
        self.round_count += 1;
        self.scan_new_records(replica);
        self.check_invalid_tails(replica);
        if self.round_count.is_multiple_of(ROUNDS_PER_PASS) {
            self.next_verified_id.get_or_insert(0);
            log_error(verify_json_files(replica));
        }
        self.verify_old_records(replica);
        if self.round_count.is_multiple_of(ROUNDS_PER_INDEX) {
            replica.store_index();
        }
        Self { previous_tick: start_tick, ..self }
    }

    fn scan_new_records(&self, replica: &Arc<Replica>) {
        let get_unscanned_bytes = |id: FileId, file: &FileState| {
            (id < self.previous_tick && file.scan_ticks.start < file.change_tick)
                .then(|| file.len - file.summary.valid_len())
        };
        for id in select_files(replica, 0, MAX_SCAN_BYTES, get_unscanned_bytes) {
            log_error(replica.extend_summary(id));
        }
    }

    /// A segment ends with stale data or zeros only while it is written to. In an idle file, invalid
    /// data may be corruption that occurred before the first scan.
    fn check_invalid_tails(&self, replica: &Replica) {
        let has_invalid_tail = |_, file: &FileState| {
            let is_scanned = file.change_tick < self.previous_tick.min(file.scan_ticks.start);
            (is_scanned && !file.is_tail_checked && file.summary.valid_len() < file.len)
                .then_some(file.len)
        };
        for id in select_files(replica, 0, MAX_VERIFY_BYTES, has_invalid_tail) {
            let Some(file) = replica.get_file_state(id) else { continue };
            replica.update_state(|state| {
                if state.role == Role::Following {
                    tracing::warn!(file = &*file.path, "reconciling a file with invalid records");
                    state.revoke_writer();
                } else if state.is_leader() && state.outbox.request_repair(id, &file.path, None) {
                    state.tree.mark_tail_checked(id);
                }
            });
        }
    }

    fn verify_old_records(&mut self, replica: &Arc<Replica>) {
        let Some(first_id) = self.next_verified_id else { return };
        let get_valid_len = |_, file: &FileState| Some(file.summary.valid_len());
        let ids = select_files(replica, first_id, MAX_VERIFY_BYTES, get_valid_len);
        self.next_verified_id = ids.last().map(|id| id + 1);
        ids.into_iter().for_each(|id| log_error(verify_file(replica, id)));
    }
}

/// Returns the record files from `first_id` on for which `get_cost` returns a byte count, until
/// their total reaches `max_bytes`.
fn select_files(
    replica: &Replica,
    first_id: FileId,
    max_bytes: u64,
    get_cost: impl Fn(FileId, &FileState) -> Option<u64>,
) -> Vec<FileId> {
    let (mut ids, mut total_bytes) = (Vec::new(), 0);
    for (id, file) in replica.lock_state().tree.files().range(first_id..) {
        if total_bytes >= max_bytes {
            break;
        }
        if let Some(bytes) = get_cost(*id, file)
            && parse_segment_number(&file.path).is_some()
        {
            total_bytes += bytes.max(MIN_FILE_BYTES);
            ids.push(*id);
        }
    }
    ids
}

/// A leader repairs a corrupt file from a follower. A follower ends its session, so that the next
/// reconciliation replaces the file.
fn verify_file(replica: &Arc<Replica>, id: FileId) -> io::Result<()> {
    let Some((offset, file)) = replica.find_corruption(id)?.zip(replica.get_file_state(id)) else {
        return Ok(());
    };
    let path = replica.data().path().join(&*file.path);
    tracing::error!(file = %path.display(), offset, "the scrubber found corrupt data");
    replica.update_state(|state| {
        if state.is_leader() {
            state.outbox.request_repair(id, &file.path, Some(offset));
        } else {
            state.tree.discard_summary(id);
            state.request_replacement(id);
        }
    });
    Ok(())
}

/// Starts the repair of each corrupt JSON file, as [`verify_file`] does.
fn verify_json_files(replica: &Arc<Replica>) -> io::Result<()> {
    let listing = replica.lock_state().tree.to_listing();
    for (id, path) in listing.files.into_iter().filter(|(_, path)| is_json_file(path)) {
        let Some(reader) = replica.open_reader(id)? else { continue };
        if !is_valid_json(&reader.read_range(0, u64::MAX)?) {
            let file = replica.data().path().join(&*path);
            tracing::error!(file = %file.display(), "the scrubber found corrupt data");
            replica.update_state(|state| {
                if state.role == Role::Following {
                    state.revoke_writer();
                } else if state.is_leader() {
                    state.outbox.request_repair(id, &path, None);
                }
            });
        }
    }
    Ok(())
}

fn log_error(result: io::Result<()>) {
    if let Err(error) = result {
        tracing::warn!(%error, "the scrubber cannot access a file");
    }
}
