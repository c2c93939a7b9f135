//! The state that a replica's sessions, its scrubber and its broker share.

mod health;
mod index;
mod install;
mod monitored_file;
mod path_locks;
mod reader;
mod recovery;
mod sync;
mod writer;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use nsq_log::{Directory, Disk, Quota};
use parking_lot::{Mutex, MutexGuard, RwLock};
use tokio_util::sync::CancellationToken;

use crate::blocking::run_blocking;
use crate::frame::FileId;
use crate::outbox::Outbox;
use crate::tree::{Tick, Tree};

use health::Health;
pub use index::IndexEntry;
pub(crate) use install::InstallPlan;
use path_locks::PathLocks;
pub(crate) use reader::FileReader;
pub(crate) use writer::Writer;

/// What the current [`Writer`] does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Role {
    /// There is no writer.
    #[default]
    Idle,
    /// It reconciles, recovers or clears the files.
    Reconciling,
    Following,
    /// It leads, and no broker has accessed the files yet.
    Recovering,
    Leading,
}

/// The part of a [`Replica`] that its mutex protects. The mutex is never held during I/O.
#[derive(Debug, Default)]
pub(crate) struct State {
    pub tree: Tree,
    pub outbox: Outbox,
    pub role: Role,
    pub is_complete: bool,
    /// A protected reconciliation ran out of space, and an unprotected one would fit.
    pub needs_in_place_reconciliation: bool,
    /// When a broker first accessed the files, while the role is [`Role::Leading`].
    pub first_access_tick: Tick,
    /// See [`crate::Source::has_corrupt_write`].
    pub has_corrupt_write: bool,
    pub health: Health,
    /// Revokes the current [`Writer`].
    revocation: CancellationToken,
    /// The bytes that this replica has added to the quota.
    counted_bytes: u64,
}

impl State {
    pub fn is_leader(&self) -> bool {
        matches!(self.role, Role::Recovering | Role::Leading)
    }

    /// Makes the current [`Writer`] fail, and ends its sessions.
    pub fn revoke_writer(&mut self) {
        self.revocation.cancel();
        self.outbox.reset();
        self.role = Role::Idle;
    }

    /// Records a disk error. It ends a follower's session, so that a reconciliation follows.
    pub fn mark_unreliable(&mut self) {
        self.health.record_error();
        if !self.is_leader() {
            self.revoke_writer();
        }
    }

    /// Records a disk error after which the contents of the file `id` cannot be trusted.
    pub fn request_replacement(&mut self, id: FileId) {
        self.health.record_error();
        // If it was requested before, a running reconciliation is already replacing the file.
        if self.tree.request_replacement(id) {
            self.mark_unreliable();
        }
    }
}

/// One replica's files.
#[derive(Debug)]
pub(crate) struct Replica {
    /// `shards/N`, which holds the markers and the index.
    directory: Directory,
    /// The mirrored tree.
    data: Directory,
    quota: Arc<Quota>,
    /// Each mutation holds this until it is in the tree and the outbox. Only a new writer and a
    /// repair hold it exclusively.
    mutation_lock: RwLock<()>,
    /// Held while a path is resolved or changed, so that the tree and the disk agree on each file's
    /// identity. They are taken after `mutation_lock`.
    path_locks: PathLocks,
    /// Serializes [`Writer::sync_dirty`], since only one caller sees a write-back error.
    sync_lock: Mutex<()>,
    /// The hash of the stored index. Each write of the index holds this lock.
    index_hash: Mutex<u128>,
    state: Mutex<State>,
}

impl Replica {
    pub fn data(&self) -> &Directory {
        &self.data
    }

    pub fn quota(&self) -> &Quota {
        &self.quota
    }

    pub fn lock_state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Runs `update` on the state, and then adjusts the quota.
    pub fn update_state<T>(&self, update: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let result = update(&mut state);
        // A leader's logs count themselves.
        let bytes = if state.role == Role::Leading { 0 } else { state.tree.total_bytes() };
        if bytes != state.counted_bytes {
            self.quota.add_usage(bytes.saturating_sub(state.counted_bytes));
            self.quota.remove_usage(state.counted_bytes.saturating_sub(bytes));
            state.counted_bytes = bytes;
        }
        result
    }

    /// Runs `operation` on a thread that may block.
    pub async fn run_blocking<T: Send + 'static>(
        self: &Arc<Self>,
        operation: impl FnOnce(&Arc<Replica>) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let replica = self.clone();
        run_blocking(&self.data, move || operation(&replica)).await
    }

    fn disk(&self) -> &dyn Disk {
        &**self.data.disk()
    }

    fn resolve_path(&self, path: &str) -> PathBuf {
        self.data.path().join(path)
    }
}

impl Drop for Replica {
    fn drop(&mut self) {
        self.quota.remove_usage(self.state.get_mut().counted_bytes);
    }
}
