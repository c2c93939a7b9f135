//! Writes and rotates the files of one topic.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use anyhow::Context;
use flate2::Compression;
use flate2::write::GzEncoder;

use super::options::FileOptions;
use super::template::{FileNameTemplate, REVISION};

/// What to do after appending bodies: only write, also fsync, or also close the file.
#[derive(Clone, Copy, PartialEq)]
pub enum FlushMode {
    Write,
    Sync,
    Close,
}

/// The current output file of a topic, and the state that names the next one.
pub struct FileWriter {
    file_options: FileOptions,
    template: Arc<FileNameTemplate>,
    topic: String,
    name: String,
    revision: u32,
    open: Option<OpenFile>,
}

struct OpenFile {
    file: File,
    path: PathBuf,
    open_time: Instant,
    /// The size in bytes, before compression.
    size: u64,
    lines: Vec<u8>,
    is_synced: bool,
}

impl FileWriter {
    /// Creates the directories, so that a failure occurs before any message is consumed.
    pub fn new(
        file_options: FileOptions,
        template: Arc<FileNameTemplate>,
        topic: &str,
    ) -> anyhow::Result<Self> {
        for directory in file_options.work_dir().iter().chain([&file_options.output_dir]) {
            create_directory(directory)
                .with_context(|| format!("cannot create {}", directory.display()))?;
        }
        Ok(Self {
            file_options,
            template,
            topic: topic.to_owned(),
            name: String::new(),
            revision: 0,
            open: None,
        })
    }

    /// Appends each of `bodies` as a line, rotating as configured, and then flushes as `flush_mode`
    /// says.
    pub fn write_bodies<'a>(
        &mut self,
        bodies: impl Iterator<Item = &'a [u8]>,
        flush_mode: FlushMode,
    ) -> anyhow::Result<()> {
        let name = self.template.expand(&self.topic)?;
        let directory =
            self.file_options.work_dir().unwrap_or_else(|| self.file_options.output_dir.clone());
        self.write(&name, &directory, bodies, flush_mode)
            .with_context(|| format!("cannot write {}", directory.join(&name).display()))
    }

    fn write<'a>(
        &mut self,
        name: &str,
        directory: &Path,
        bodies: impl Iterator<Item = &'a [u8]>,
        flush_mode: FlushMode,
    ) -> io::Result<()> {
        let interval = self.file_options.rotate_interval;
        let is_expired = |open: &OpenFile| open.open_time.elapsed() > interval;
        if name != self.name || self.open.as_ref().is_some_and(is_expired) {
            self.close()?;
        }
        if name != self.name {
            (self.name, self.revision) = (name.to_owned(), 0);
        }
        for body in bodies {
            let open = self.open_file(directory)?;
            open.lines.extend_from_slice(body);
            open.lines.push(b'\n');
            open.size += body.len() as u64 + 1;
            let size = open.size;
            if self.exceeds_rotate_size(size) {
                self.close()?;
            }
        }
        match flush_mode {
            FlushMode::Close => self.close(),
            FlushMode::Sync if !self.file_options.skip_empty_files => {
                self.open_file(directory)?;
                self.flush(flush_mode)
            }
            _ => self.flush(flush_mode),
        }
    }

    fn exceeds_rotate_size(&self, size: u64) -> bool {
        (1..size).contains(&self.file_options.rotate_size)
    }

    fn build_path(&self, directory: &Path) -> PathBuf {
        directory.join(self.name.replace(REVISION, &format!("-{:06}", self.revision)))
    }

    fn open_file(&mut self, directory: &Path) -> io::Result<&mut OpenFile> {
        while self.open.is_none() {
            self.open = self.try_open(self.build_path(directory))?;
            self.revision += u32::from(self.open.is_none());
        }
        Ok(self.open.as_mut().expect("the loop exits only with an open file"))
    }

    /// Opens `path`, or returns `None` if the current revision cannot be appended to.
    fn try_open(&self, path: PathBuf) -> io::Result<Option<OpenFile>> {
        if self.file_options.work_dir().is_some()
            && self.build_path(&self.file_options.output_dir).try_exists()?
        {
            return Ok(None);
        }
        let must_be_new = self.file_options.gzip || self.file_options.rotates_by_time();
        create_directory(get_parent(&path))?;
        let mut options = File::options();
        let file = match options
            .read(true)
            .append(true)
            .create(true)
            .create_new(must_be_new)
            .open(&path)
        {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(None),
            opened => opened?,
        };
        let (size, mut last) = (file.metadata()?.len(), *b"\n");
        if self.exceeds_rotate_size(size) {
            return Ok(None);
        }
        sync_parent_directory(&path)?;
        tracing::info!("writing {}", path.display());
        // A crash may have left a partial last line. Terminate it, so that the next message starts
        // its own.
        file.read_at(&mut last, size.saturating_sub(1))?;
        let lines = if last == *b"\n" { Vec::new() } else { vec![b'\n'] };
        Ok(Some(OpenFile { file, path, open_time: Instant::now(), size, lines, is_synced: true }))
    }

    /// Each fsync completes a gzip member, so that every finished message is readable after a
    /// crash.
    fn flush(&mut self, flush_mode: FlushMode) -> io::Result<()> {
        let (Some(open), gzip) = (&mut self.open, self.file_options.gzip) else { return Ok(()) };
        // An empty file is not valid gzip.
        let needs_member = gzip && flush_mode == FlushMode::Close && open.size == 0;
        if needs_member || !(open.lines.is_empty() || gzip && flush_mode == FlushMode::Write) {
            if gzip {
                let mut member =
                    GzEncoder::new(Vec::new(), Compression::new(self.file_options.gzip_level));
                member.write_all(&open.lines)?;
                open.file.write_all(&member.finish()?)?;
            } else {
                open.file.write_all(&open.lines)?;
            }
            open.lines.clear();
            open.is_synced = false;
        }
        if flush_mode != FlushMode::Write && !open.is_synced {
            open.file.sync_data()?;
            open.is_synced = true;
        }
        Ok(())
    }

    fn close(&mut self) -> io::Result<()> {
        self.flush(FlushMode::Close)?;
        let Some(OpenFile { path, .. }) = self.open.take() else { return Ok(()) };
        if self.file_options.work_dir().is_some() {
            while let Err(error) =
                link_or_copy(&path, &self.build_path(&self.file_options.output_dir))
            {
                if error.kind() != ErrorKind::AlreadyExists {
                    return Err(error);
                }
                self.revision += 1;
            }
            fs::remove_file(&path)?;
        }
        self.revision += 1;
        Ok(())
    }
}

/// Atomically makes the file at `from` appear at `to`. Fails if `to` exists.
fn link_or_copy(from: &Path, to: &Path) -> io::Result<()> {
    create_directory(get_parent(to))?;
    match fs::hard_link(from, to) {
        Err(error) if error.kind() == ErrorKind::CrossesDevices => {
            let copy = get_parent(to).join(format!(".{:016x}.part", fastrand::u64(..)));
            let copied = fs::copy(from, &copy).and_then(|_| File::open(&copy)?.sync_all());
            let linked = copied.and_then(|()| fs::hard_link(&copy, to));
            linked.and(fs::remove_file(&copy))?;
        }
        linked => linked?,
    }
    sync_parent_directory(to)
}

fn get_parent(path: &Path) -> &Path {
    path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."))
}

/// Fsyncs the directory that contains `path`, which the file's own fsync does not cover.
fn sync_parent_directory(path: &Path) -> io::Result<()> {
    File::open(get_parent(path))?.sync_all()
}

fn create_directory(directory: &Path) -> io::Result<()> {
    let missing: Vec<_> = directory.ancestors().take_while(|ancestor| !ancestor.exists()).collect();
    fs::create_dir_all(directory)?;
    missing.into_iter().try_for_each(sync_parent_directory)
}
