//! The disk that a leader's broker writes to.

use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Once;

use nsq_log::{Disk, File, FollowerVolume, SkipCause, is_disk_full};

use super::repair::check_skip;
use crate::frame::FileId;
use crate::path::{DELETED_SUFFIX, TOPICS, get_parent, is_file_path, is_topic_path, validate_path};
use crate::replica::{Role, State, Writer};

/// The errors of exhausted file descriptors, which have no stable `ErrorKind`.
const ENFILE: i32 = 23;
const EMFILE: i32 = 24;

/// Passes each mutation within the replica's data directory to a [`Writer`].
#[derive(Debug)]
pub(super) struct MirrorDisk {
    writer: Writer,
    first_use: Once,
}

#[derive(Debug)]
struct MirrorFile {
    writer: Writer,
    id: FileId,
    file: Box<dyn File>,
}

impl MirrorDisk {
    pub fn new(writer: Writer) -> Self {
        Self { writer, first_use: Once::new() }
    }

    fn inner(&self) -> &dyn Disk {
        &**self.writer.replica().data().disk()
    }

    /// Returns `path` relative to the data directory, and records that a broker uses the files.
    fn begin_access<'a>(&self, path: &'a Path) -> io::Result<&'a str> {
        self.first_use.call_once(|| {
            _ = self.writer.update_state(|state| {
                (state.role, state.first_access_tick) = (Role::Leading, state.tree.advance_tick());
            });
        });
        let relative_path = path.strip_prefix(self.writer.replica().data().path()).ok();
        relative_path.and_then(Path::to_str).ok_or_else(|| {
            io::Error::new(io::ErrorKind::InvalidInput, "the path is outside the mirrored tree")
        })
    }
}

fn is_deleted_topic(path: &str) -> bool {
    get_parent(path) == TOPICS && path.ends_with(DELETED_SUFFIX)
}

/// Returns `result`, and makes the replica unreliable if its error indicates a failing disk.
fn check_mutation<T>(writer: &Writer, result: io::Result<T>) -> io::Result<T> {
    use io::ErrorKind::{InvalidFilename, NotFound};
    result.inspect_err(|error| {
        let is_exempt = is_disk_full(error)
            || matches!(error.kind(), NotFound | InvalidFilename)
            || matches!(error.raw_os_error(), Some(ENFILE | EMFILE));
        if !is_exempt {
            // It does nothing if the error is the fence.
            let _ = writer.update_state(State::mark_unreliable);
        }
    })
}

impl Disk for MirrorDisk {
    fn is_blocking(&self) -> bool {
        self.inner().is_blocking()
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<(String, u64)>> {
        self.begin_access(directory)?;
        self.inner().list(directory)
    }

    fn create_directory(&self, directory: &Path) -> io::Result<()> {
        match self.begin_access(directory)? {
            // Every replica has these.
            "" | TOPICS => self.writer.check_revocation(),
            path => validate_path(path, is_topic_path)
                .and_then(|()| check_mutation(&self.writer, self.writer.create_directory(path))),
        }
    }

    fn remove_directory(&self, directory: &Path) -> io::Result<()> {
        let path = self.begin_access(directory)?;
        if is_deleted_topic(path) {
            return self.inner().remove_directory(directory);
        }
        validate_path(path, is_topic_path)?;
        check_mutation(&self.writer, self.writer.remove_directory(path))
    }

    fn sync_directory(&self, directory: &Path) -> io::Result<()> {
        match self.begin_access(directory) {
            Ok(path) => self.writer.sync_directory(path),
            Err(_) => self.inner().sync_directory(directory),
        }
    }

    fn open(&self, path: &Path, create: bool) -> io::Result<Box<dyn File>> {
        let path = self.begin_access(path)?;
        validate_path(path, is_file_path)?;
        let (id, file) = check_mutation(&self.writer, self.writer.open_file(path, create))?;
        Ok(Box::new(MirrorFile { writer: self.writer.clone(), id, file }))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let (from, to) = (self.begin_access(from)?, self.begin_access(to)?);
        if is_topic_path(from) && is_deleted_topic(to) {
            check_mutation(&self.writer, self.writer.detach_directory(from, to))
        } else if is_file_path(from) && is_file_path(to) && get_parent(from) == get_parent(to) {
            check_mutation(&self.writer, self.writer.rename_file(from, to))
        } else {
            let message = format!("a rename to {to:?} cannot be mirrored");
            Err(io::Error::new(io::ErrorKind::Unsupported, message))
        }
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        let path = self.begin_access(path)?;
        validate_path(path, is_file_path)?;
        check_mutation(&self.writer, self.writer.remove_file(path))
    }

    fn read_available_bytes(&self, directory: &Path) -> io::Result<u64> {
        self.inner().read_available_bytes(directory)
    }

    fn measure_eviction_headroom(&self, directory: &Path) -> io::Result<u64> {
        self.inner().measure_eviction_headroom(directory)
    }

    fn find_fullest_follower(&self) -> Option<FollowerVolume> {
        self.writer.replica().lock_state().outbox.find_fullest_follower()
    }

    fn check_skip(&self, path: &Path, offset: u64, cause: SkipCause) -> io::Result<()> {
        let path = self.begin_access(path)?;
        self.writer.update_state(|state| {
            state.tree.find_file(path).map_or(Ok(()), |id| check_skip(state, id, offset, cause))
        })?
    }
}

impl File for MirrorFile {
    fn size(&self) -> io::Result<u64> {
        self.file.size()
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.file.read_at(buffer, offset)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        check_mutation(&self.writer, self.writer.write_file(self.id, &*self.file, bytes, offset))
    }

    fn write_zeros(&self, range: Range<u64>) -> io::Result<()> {
        check_mutation(&self.writer, self.writer.preallocate_file(self.id, &*self.file, range))
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        check_mutation(&self.writer, self.writer.truncate_file(self.id, &*self.file, size))
    }

    fn sync(&self) -> io::Result<()> {
        self.writer.sync_file(self.id, &*self.file)
    }

    fn try_lock(&self) -> io::Result<bool> {
        self.file.try_lock()
    }
}
