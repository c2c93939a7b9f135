//! Detects unreadable files, whether a broker, a session or the scrubber reads them.

use std::sync::Arc;
use std::{fmt, io};

use nsq_log::File;

use super::Replica;
use crate::frame::FileId;

/// A file whose read errors request its replacement.
struct MonitoredFile {
    replica: Arc<Replica>,
    id: FileId,
    file: Box<dyn File>,
}

impl Replica {
    /// Wraps `file`, whose id is `id`, so that a failed read makes the replica unreliable.
    pub(super) fn monitor_file(self: &Arc<Self>, id: FileId, file: Box<dyn File>) -> Box<dyn File> {
        Box::new(MonitoredFile { replica: self.clone(), id, file })
    }
}

impl fmt::Debug for MonitoredFile {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.file.fmt(formatter)
    }
}

impl File for MonitoredFile {
    fn size(&self) -> io::Result<u64> {
        self.file.size()
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.file.read_at(buffer, offset).inspect_err(|_| {
            self.replica.update_state(|state| {
                state.health.record_read_error();
                state.request_replacement(self.id);
            });
        })
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.file.write_at(bytes, offset)
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.file.truncate(size)
    }

    fn sync(&self) -> io::Result<()> {
        self.file.sync()
    }

    fn try_lock(&self) -> io::Result<bool> {
        self.file.try_lock()
    }
}
