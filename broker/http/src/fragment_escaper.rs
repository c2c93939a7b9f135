//! Escapes `#` in request targets, before hyper discards it and the rest of the target.
//!
//! Go's server keeps it, so scripts and clients send `?topic=t#ephemeral` unescaped.

use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::request_scanner::RequestScanner;

/// Wraps a stream of HTTP/1 requests. It copies only reads that have a `#` in a request line.
pub struct FragmentEscaper<S> {
    stream: S,
    scanner: RequestScanner,
    /// Escaped bytes that have not been read yet.
    pending: VecDeque<u8>,
}

impl<S> FragmentEscaper<S> {
    /// Wraps `stream`, which must be at the start of a request.
    pub fn new(stream: S) -> Self {
        Self { stream, scanner: RequestScanner::default(), pending: VecDeque::new() }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for FragmentEscaper<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        if this.pending.is_empty() {
            let start = buffer.filled().len();
            ready!(Pin::new(&mut this.stream).poll_read(cx, buffer))?;
            let received = &buffer.filled()[start..];
            let mut copied_len = 0;
            let result = this.scanner.scan(received, |request_line| {
                for offset in memchr::memchr_iter(b'#', &received[request_line.clone()]) {
                    let index = request_line.start + offset;
                    this.pending.extend(&received[copied_len..index]);
                    this.pending.extend(b"%23");
                    copied_len = index + 1;
                }
            });
            if result.is_err() {
                // A failed read must not fill the buffer.
                buffer.set_filled(start);
                return Poll::Ready(result);
            }
            if copied_len == 0 {
                return Poll::Ready(Ok(()));
            }
            this.pending.extend(&received[copied_len..]);
            buffer.set_filled(start);
        }
        let len = this.pending.len().min(buffer.remaining());
        buffer.put_slice(&this.pending.make_contiguous()[..len]);
        this.pending.drain(..len);
        if this.pending.is_empty() {
            this.pending.shrink_to_fit();
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for FragmentEscaper<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use tokio::io::AsyncReadExt;

    use super::*;

    /// `@` stands for a `#` that must be escaped. Every other `#` must stay.
    const REQUESTS: &str = "\
        POST /pub?topic=t@ephemeral HTTP/1.1\r\nAuthorization: Bearer a#b\r\n\
        content-LENGTH:  023 \r\n\r\nGET /a#b HTTP/1.1\r\n\r\n##\
        \r\nGET /stats?topic=t@ephemeral&channel=c@ephemeral HTTP/1.1\nX-Content-Length: 9\n\n\
        POST /mpub?topic=u@ HTTP/1.1\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n\
        A;a=#\r\n0\r\n\r\n#\r\n##\r\n1\r\n#\r\n0\r\nTrailer: #\r\n\r\n\
        GET /@ HTTP/1.1\r\n\r\n";

    #[test]
    fn only_request_lines_are_escaped_at_any_read_size() {
        let input = REQUESTS.replace('@', "#");
        for read_size in 1..=input.len() {
            let mut escaper = FragmentEscaper::new(input.as_bytes());
            let (mut output, mut buffer) = (Vec::new(), vec![0; read_size]);
            while let len @ 1.. = escaper.read(&mut buffer).now_or_never().unwrap().unwrap() {
                output.extend_from_slice(&buffer[..len]);
            }
            assert_eq!(String::from_utf8(output).unwrap(), REQUESTS.replace('@', "%23"));
        }
    }

    #[test]
    fn endless_chunk_size_line_is_rejected() {
        let head = b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1";
        let stream = head.chain(tokio::io::repeat(b' ').take(1 << 20));
        let mut output = Vec::new();
        let result = FragmentEscaper::new(stream).read_to_end(&mut output).now_or_never();
        assert_eq!(
            result.unwrap().unwrap_err().to_string(),
            "a chunk size line exceeds 32768 bytes"
        );
    }
}
