//! Reads standard input and splits it into message bodies.

use std::io::{self, BufRead, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;
use tokio::sync::mpsc;

use crate::error::make_usage_error;

const READ_BYTES: usize = 256 << 10;
/// Far above any broker's message size limit. Bounds memory when the delimiter is wrong.
const MAX_LINE_BYTES: usize = 256 << 20;

/// One or more complete lines, or the error that ended the input.
type Chunk = anyhow::Result<Vec<u8>>;

/// How input is divided into messages. Empty messages are skipped, because NSQ rejects them.
#[derive(Clone, Copy)]
pub enum LineFormat {
    /// A text file. Byte-order marks, the CR of each CRLF, and blank lines are dropped.
    Text,
    /// Raw bytes between occurrences of this delimiter.
    Delimited(u8),
}

impl LineFormat {
    /// Reads standard input on a new thread, which sends lines as soon as they are complete.
    pub fn spawn_stdin_reader(self) -> mpsc::Receiver<Chunk> {
        let (sender, receiver) = mpsc::channel(1);
        std::thread::spawn(move || {
            if let Err(error) = self.read_chunks(&sender) {
                let _ = sender.blocking_send(Err(error.context("cannot read standard input")));
            }
        });
        receiver
    }

    /// Returns the message bodies in `chunk`.
    pub fn split_lines(self, chunk: &[u8]) -> Vec<&[u8]> {
        let mut start = 0;
        let ends = memchr::memchr_iter(self.delimiter(), chunk).chain([chunk.len()]);
        let lines = ends.map(|end| &chunk[std::mem::replace(&mut start, end + 1)..end]);
        match self {
            // Concatenated files have a byte-order mark at the start of later lines too.
            Self::Text => lines
                .map(|line| line.trim_prefix("\u{feff}".as_bytes()).trim_suffix(b"\r"))
                .filter(|line| !line.trim_ascii().is_empty())
                .collect(),
            Self::Delimited(_) => lines.filter(|line| !line.is_empty()).collect(),
        }
    }

    fn delimiter(self) -> u8 {
        match self {
            Self::Text => b'\n',
            Self::Delimited(delimiter) => delimiter,
        }
    }

    fn open_stdin(self) -> io::Result<Box<dyn Read>> {
        let mut stdin = io::stdin().lock();
        // The UTF-16 decoder waits for three bytes, which would delay a short first line.
        Ok(match (self, stdin.fill_buf()?) {
            (Self::Text, [0xfe | 0xff, ..]) => {
                Box::new(DecodeReaderBytesBuilder::new().build(stdin))
            }
            _ => Box::new(stdin),
        })
    }

    /// Sends chunks until the end of input. The last line needs no delimiter.
    fn read_chunks(self, chunks: &mpsc::Sender<Chunk>) -> anyhow::Result<()> {
        let mut input = self.open_stdin()?;
        let (mut buffer, mut partial) = (vec![0; READ_BYTES], Vec::new());
        loop {
            let bytes = match input.read(&mut buffer) {
                Ok(0) => return Ok(chunks.blocking_send(Ok(partial))?),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                result => &buffer[..result?],
            };
            let end = memchr::memrchr(self.delimiter(), bytes).map_or(0, |index| index + 1);
            let (complete, rest) = bytes.split_at(end);
            if !complete.is_empty() {
                partial.extend_from_slice(complete);
                chunks.blocking_send(Ok(std::mem::take(&mut partial)))?;
            }
            partial.extend_from_slice(rest);
            if partial.len() > MAX_LINE_BYTES {
                return Err(make_usage_error("a line is longer than 256 MiB; check --delimiter"));
            }
        }
    }
}
