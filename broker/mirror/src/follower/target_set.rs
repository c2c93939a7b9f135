//! Maps the leader's file ids to a follower's files, and applies operations to them.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use nsq_log::{File, MAX_PREALLOCATION_BYTES, is_spare_file};

use super::staging::Staging;
use crate::connection::CHUNK_BYTES;
use crate::frame::{FileId, Listing, Operation, create_frame_error};
use crate::path::{get_parent, is_file_path, is_topic_path, validate_path};
use crate::replica::Writer;
use crate::summary::read_range;

/// Bounds the file descriptors of a shard with many busy topics.
const MAX_OPEN_FILE_COUNT: usize = 64;

/// One of the leader's files.
#[derive(Debug)]
struct Target {
    path: Arc<str>,
    /// Where its contents are until the install, unless they are an old file's.
    staged_path: Option<String>,
}

/// The leader's files, by the leader's ids.
#[derive(Debug)]
pub(super) struct TargetSet {
    writer: Writer,
    /// Present while the old files must stay intact.
    staging: Option<Staging>,
    targets: BTreeMap<FileId, Target>,
    /// The follower's own id and the handle of recently written files.
    open_files: BTreeMap<FileId, (FileId, Arc<dyn File>)>,
}

impl TargetSet {
    pub fn new(writer: Writer) -> Self {
        Self { writer, staging: None, targets: BTreeMap::new(), open_files: BTreeMap::new() }
    }

    /// Adds the files of `listing`, and creates the missing ones. With `is_protected`, all changes
    /// are staged until [`Self::install_staged_files`].
    pub fn add_listing(&mut self, listing: &Listing, is_protected: bool) -> io::Result<()> {
        self.staging = is_protected.then(Staging::default);
        listing.directories.iter().try_for_each(|path| self.create_directory(path))?;
        for (id, path) in &listing.files {
            if self.writer.replica().lock_state().tree.find_file(path).is_some() {
                self.targets.insert(*id, Target { path: path.clone(), staged_path: None });
            } else {
                self.create_file(*id, path)?;
            }
        }
        Ok(())
    }

    /// Installs the staged changes, if changes are being staged.
    pub fn install_staged_files(&mut self) -> io::Result<()> {
        let Some(staging) = self.staging.take() else { return Ok(()) };
        let files = self
            .targets
            .iter_mut()
            .map(|(id, Target { path, staged_path })| (*id, &**path, staged_path.take().is_some()));
        staging.install(&self.writer, files)
    }

    /// Closes the cached file handles.
    pub fn close_files(&mut self) {
        self.open_files.clear();
    }

    /// Applies `operation`, whose frame had `data`.
    pub fn apply_operation(&mut self, operation: &Operation, data: &[u8]) -> io::Result<()> {
        match *operation {
            Operation::CreateDirectory { ref path } => self.create_directory(path),
            Operation::RemoveDirectory { ref path } => self.remove_directory(path),
            Operation::CreateFile { id, ref path } => self.create_file(id, path),
            Operation::Write { offset: len, .. }
            | Operation::Truncate { len, .. }
            | Operation::Preallocate { end: len, .. }
                if len > u32::MAX.into() =>
            {
                Err(create_frame_error(format!("offset {len} exceeds {}", u32::MAX)))
            }
            Operation::Write { id, offset } => {
                let (writer, local_id, file) = self.open_file(id, u64::MAX)?;
                writer.write_file(local_id, file, data, offset)
            }
            Operation::Preallocate { start, end, .. }
                if end.checked_sub(start).is_none_or(|len| len > MAX_PREALLOCATION_BYTES) =>
            {
                Err(create_frame_error(format!("invalid preallocation from {start} to {end}")))
            }
            Operation::Preallocate { id, start, end } => {
                let (writer, local_id, file) = self.open_file(id, u64::MAX)?;
                writer.preallocate_file(local_id, file, start..end)
            }
            Operation::Truncate { id, len } => {
                let (writer, local_id, file) = self.open_file(id, len)?;
                writer.truncate_file(local_id, file, len)
            }
            Operation::Rename { id, ref path, replaced_id } => {
                self.rename_file(id, path, replaced_id)
            }
            Operation::RemoveFile { id } => match self.remove_target(id)? {
                Some(path) if self.staging.is_none() => self.writer.remove_file(&path),
                _ => Ok(()),
            },
        }
    }

    fn create_directory(&mut self, path: &Arc<str>) -> io::Result<()> {
        validate_path(path, is_topic_path)?;
        match &mut self.staging {
            Some(staging) => staging.create_directory(&self.writer, path),
            None => self.writer.create_directory(path),
        }
    }

    fn remove_directory(&mut self, path: &str) -> io::Result<()> {
        validate_path(path, is_topic_path)?;
        let targets = self.targets.iter().filter(|(_, target)| get_parent(&target.path) == path);
        for id in targets.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.remove_target(id)?;
        }
        match &mut self.staging {
            Some(staging) => staging.remove_directory(&self.writer, path),
            None => self.writer.remove_directory(path),
        }
    }

    fn create_file(&mut self, id: FileId, path: &Arc<str>) -> io::Result<()> {
        validate_path(path, is_file_path)?;
        let staged_path = self.staging.as_ref().map(|staging| staging.get_staged_path(id, path));
        self.writer.open_file(staged_path.as_deref().unwrap_or(path), true)?;
        self.targets.insert(id, Target { path: path.clone(), staged_path });
        Ok(())
    }

    fn rename_file(
        &mut self,
        id: FileId,
        path: &Arc<str>,
        replaced_id: Option<FileId>,
    ) -> io::Result<()> {
        validate_path(path, is_file_path)?;
        replaced_id.map(|id| self.remove_target(id)).transpose()?;
        let (_, local_id, _) = self.open_file(id, u64::MAX)?;
        let target = self.targets.get_mut(&id).expect("the file has just been opened");
        if get_parent(&target.path) != get_parent(path) {
            return Err(create_frame_error(format!("{} is in another directory", target.path)));
        }
        let old_path = std::mem::replace(&mut target.path, path.clone());
        if self.staging.is_some() {
            return Ok(());
        }
        // `Directory::replace` fsyncs before it renames, and fsyncs are not in the stream.
        if !is_spare_file(path) {
            self.writer.sync_file_if_dirty(local_id)?;
        }
        self.writer.rename_file(&old_path, path)
    }

    /// Removes the file `id` from the targets and its staged contents from the disk. Returns its path.
    fn remove_target(&mut self, id: FileId) -> io::Result<Option<Arc<str>>> {
        self.open_files.remove(&id);
        let Some(target) = self.targets.remove(&id) else { return Ok(None) };
        target.staged_path.map_or(Ok(()), |path| self.writer.remove_file(&path))?;
        Ok(Some(target.path))
    }

    /// Opens the file `id` to change it. While staging, it first copies `kept_len` bytes of an old file.
    fn open_file(&mut self, id: FileId, kept_len: u64) -> io::Result<(&Writer, FileId, &dyn File)> {
        if !self.open_files.contains_key(&id) {
            let target =
                self.targets.get_mut(&id).ok_or_else(|| create_frame_error("unknown file"))?;
            if let (Some(staging), None) = (&self.staging, &target.staged_path) {
                let staged_path =
                    target.staged_path.insert(staging.get_staged_path(id, &target.path));
                copy_file(&self.writer, &target.path, staged_path, kept_len)?;
            }
            if self.open_files.len() >= MAX_OPEN_FILE_COUNT {
                self.open_files.pop_first();
            }
            let path = target.staged_path.as_deref().unwrap_or(&target.path);
            let (local_id, file) = self.writer.open_file(path, false)?;
            let file = Arc::from(file);
            self.writer.update_state(|state| state.tree.set_handle(local_id, &file))?;
            self.open_files.insert(id, (local_id, file));
        }
        let (local_id, file) = &self.open_files[&id];
        Ok((&self.writer, *local_id, &**file))
    }
}

/// Copies up to `max_len` bytes of the file `from` to the new file `to`.
fn copy_file(writer: &Writer, from: &str, to: &str, max_len: u64) -> io::Result<()> {
    let (source_id, source) = writer.open_file(from, false)?;
    let (id, copy) = writer.open_file(to, true)?;
    // The leader sends all of such a file, and it may be unreadable.
    if writer.replica().get_file_state(source_id).is_some_and(|file| file.needs_replacement) {
        return Ok(());
    }
    let len = source.size()?.min(max_len);
    for offset in (0..len).step_by(CHUNK_BYTES) {
        let chunk_len = (len - offset).min(CHUNK_BYTES as u64);
        let chunk = read_range(Some(&*source), offset, chunk_len)?;
        writer.write_file(id, &*copy, &chunk, offset)?;
    }
    Ok(())
}
