//! Reports the messages that shutdown has not handed off, in the container's termination message.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

/// Messages that are lost if the broker's volume is deleted. The operator parses the start of this
/// error's text, up to the count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("unsent messages: {message_count} ({})", if *.is_hub_connected {
    "the connected hubs have not acknowledged them"
} else {
    "no hub is connected"
})]
pub struct UnsentMessages {
    pub(crate) message_count: u64,
    pub(crate) is_hub_connected: bool,
}

/// The file that `--termination-log` names. It is always up to date, since SIGKILL can come at
/// any time.
pub struct TerminationLog {
    file: Option<File>,
    recorded: Option<UnsentMessages>,
}

impl TerminationLog {
    /// Opens `path`, but never creates it: it exists only where the kubelet has mounted it.
    pub fn open(path: &Path) -> Self {
        let file = File::options().write(true).open(path).inspect_err(|error| {
            if error.kind() != io::ErrorKind::NotFound {
                tracing::warn!(%error, path = %path.display(), "cannot open --termination-log");
            }
        });
        Self { file: file.ok(), recorded: None }
    }

    /// Replaces the contents of the file with `unsent`. `None` empties it.
    pub fn record(&mut self, unsent: Option<UnsentMessages>) {
        if std::mem::replace(&mut self.recorded, unsent) == unsent {
            return;
        }
        self.write_line(&unsent.map(|unsent| format!("{unsent}\n")).unwrap_or_default());
    }

    /// Reports how many messages a hub has left in its unreplicated store. The operator replaces
    /// the hub's volume only after it has read this line with a count of 0.
    pub fn record_unreplicated_count(self, message_count: u64) {
        self.write_line(&format!("unreplicated messages: {message_count}\n"));
    }

    fn write_line(&self, line: &str) {
        let Some(file) = &self.file else { return };
        // Truncating first would leave the file empty if SIGKILL came between the two calls.
        let result =
            file.write_all_at(line.as_bytes(), 0).and_then(|()| file.set_len(line.len() as u64));
        if let Err(error) = result {
            tracing::warn!(%error, "cannot write --termination-log");
        }
    }
}
