use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Disk, File};

/// An in-memory file system. It stores ephemeral topics, and lets tests simulate a crash
/// in-process.
#[derive(Debug, Default)]
pub struct MemoryDisk {
    /// A directory's value is `None`.
    entries: Mutex<BTreeMap<PathBuf, Option<MemoryFile>>>,
}

#[derive(Clone, Debug, Default)]
struct MemoryFile(Arc<Mutex<Vec<u8>>>);

impl Disk for MemoryDisk {
    fn is_blocking(&self) -> bool {
        false
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<(String, u64)>> {
        let to_entry = |(path, file): (&PathBuf, &Option<MemoryFile>)| {
            let name = path.file_name().filter(|_| path.parent() == Some(directory))?;
            let size = file.as_ref().map_or(0, |file| file.0.lock().len());
            Some((name.to_string_lossy().into_owned(), size as u64))
        };
        Ok(self.entries.lock().iter().filter_map(to_entry).collect())
    }

    fn create_directory(&self, directory: &Path) -> io::Result<()> {
        self.entries.lock().insert(directory.to_owned(), None);
        Ok(())
    }

    fn remove_directory(&self, directory: &Path) -> io::Result<()> {
        self.entries.lock().retain(|path, _| !path.starts_with(directory));
        Ok(())
    }

    fn sync_directory(&self, _: &Path) -> io::Result<()> {
        Ok(())
    }

    fn open(&self, path: &Path, create: bool) -> io::Result<Box<dyn File>> {
        let mut entries = self.entries.lock();
        if create {
            entries.entry(path.to_owned()).or_insert_with(|| Some(MemoryFile::default()));
        }
        Ok(Box::new(entries.get(path).cloned().flatten().ok_or(io::ErrorKind::NotFound)?))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut entries = self.entries.lock();
        let renamed_entries: Vec<_> =
            entries.extract_if(.., |path, _| path.starts_with(from)).collect();
        if renamed_entries.is_empty() {
            return Err(io::ErrorKind::NotFound.into());
        }
        for (path, file) in renamed_entries {
            let relative_path = path.components().skip(from.components().count());
            entries.insert(to.components().chain(relative_path).collect(), file);
        }
        Ok(())
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.entries.lock().remove(path).map(drop).ok_or(io::ErrorKind::NotFound.into())
    }

    fn read_available_bytes(&self, _: &Path) -> io::Result<u64> {
        Ok(u64::MAX)
    }
}

impl File for MemoryFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.0.lock().len() as u64)
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let file = self.0.lock();
        io::Read::read(&mut file.get(offset as usize..).unwrap_or_default(), buffer)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let mut file = self.0.lock();
        let mut cursor = io::Cursor::new(&mut *file);
        cursor.set_position(offset);
        io::Write::write_all(&mut cursor, bytes)
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.0.lock().resize(size as usize, 0);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }

    fn try_lock(&self) -> io::Result<bool> {
        Ok(true)
    }
}
