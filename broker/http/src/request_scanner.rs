//! Finds the request lines in a stream of HTTP/1 requests (RFC 9112, sections 6.3 and 7.1).

use std::io;
use std::ops::Range;

/// hyper limits the length of heads, trailers and chunk extensions, but accepts any number of
/// leading zeros and spaces in a chunk size line.
const MAX_CHUNK_LINE_LEN: usize = 32 << 10;

/// Tracks the message boundaries of a request stream. It validates nothing: hyper reads the same
/// bytes, and closes the connection if they are invalid.
#[derive(Default)]
pub struct RequestScanner {
    next_line: LineKind,
    /// The bytes of a body or chunk that precede the next line. They are never examined.
    skip_len: u64,
    /// The start of a line that spans reads.
    partial_line: Vec<u8>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum LineKind {
    #[default]
    Request,
    Header(BodyFraming),
    ChunkSize,
    Trailer,
}

#[derive(Clone, Copy, PartialEq)]
enum BodyFraming {
    Length(u64),
    Chunked,
}

impl RequestScanner {
    /// Scans the stream's next `bytes`, and calls `on_request_line` with each range of them that is
    /// part of a request line. Fails if a chunk size line exceeds [`MAX_CHUNK_LINE_LEN`].
    pub fn scan(
        &mut self,
        bytes: &[u8],
        mut on_request_line: impl FnMut(Range<usize>),
    ) -> io::Result<()> {
        let mut start = 0;
        while start < bytes.len() {
            if self.skip_len > 0 {
                let len = self.skip_len.min((bytes.len() - start) as u64);
                self.skip_len -= len;
                start += len as usize;
                continue;
            }
            let newline = memchr::memchr(b'\n', &bytes[start..]);
            let end = newline.map_or(bytes.len(), |offset| start + offset + 1);
            if self.next_line == LineKind::Request {
                on_request_line(start..end);
            }
            if self.next_line == LineKind::ChunkSize
                && self.partial_line.len() + (end - start) > MAX_CHUNK_LINE_LEN
            {
                let cause = format!("a chunk size line exceeds {MAX_CHUNK_LINE_LEN} bytes");
                return Err(io::Error::new(io::ErrorKind::InvalidData, cause));
            }
            if newline.is_some() && self.partial_line.is_empty() {
                self.handle_line(&bytes[start..end]);
            } else {
                self.partial_line.extend_from_slice(&bytes[start..end]);
                if newline.is_some() {
                    let line = std::mem::take(&mut self.partial_line);
                    self.handle_line(&line);
                }
            }
            start = end;
        }
        Ok(())
    }

    fn handle_line(&mut self, line: &[u8]) {
        use {BodyFraming::*, LineKind::*};
        (self.next_line, self.skip_len) = match (self.next_line, line.trim_ascii_end()) {
            (Request | Trailer, []) => (Request, 0),
            (Request, _) => (Header(Length(0)), 0),
            (Header(Length(len)), []) => (Request, len),
            (Header(Chunked), []) => (ChunkSize, 0),
            (Header(framing), header) => (Header(framing.apply_header(header)), 0),
            (ChunkSize, size) => match parse_leading_number(size, 16) {
                0 => (Trailer, 0),
                len => (ChunkSize, len.saturating_add(b"\r\n".len() as u64)),
            },
            (Trailer, _) => (Trailer, 0),
        };
    }
}

impl BodyFraming {
    fn apply_header(self, header: &[u8]) -> Self {
        let get_value = |name: &[u8]| {
            let (prefix, value) = header.split_at_checked(name.len())?;
            prefix.eq_ignore_ascii_case(name).then_some(value)
        };
        // hyper rejects every transfer encoding that does not end in `chunked`.
        if self == Self::Chunked || get_value(b"transfer-encoding:").is_some() {
            return Self::Chunked;
        }
        get_value(b"content-length:")
            .map_or(self, |len| Self::Length(parse_leading_number(len, 10)))
    }
}

fn parse_leading_number(text: &[u8], radix: u32) -> u64 {
    let digits = text.trim_ascii_start().iter().map_while(|byte| char::from(*byte).to_digit(radix));
    digits.fold(0, |number, digit| number.saturating_mul(radix.into()).saturating_add(digit.into()))
}
