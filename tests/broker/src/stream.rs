//! TLS and compression layers for blocking clients, built on third-party stream types.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::sync::{Arc, Mutex};

use flate2::write::{DeflateDecoder, DeflateEncoder};
use rustls::{ClientConfig, ClientConnection, StreamOwned};

trait Duplex: Read + Write + Send {}

impl<S: Read + Write + Send> Duplex for S {}

/// A shared handle to a connection, so that a layer's reader and writer can both use it.
#[derive(Clone)]
pub struct Stream(Arc<Mutex<dyn Duplex>>);

impl Stream {
    /// Wraps `stream` in a shared handle.
    pub fn new(stream: impl Read + Write + Send + 'static) -> Self {
        Self(Arc::new(Mutex::new(stream)))
    }

    /// Adds a TLS layer. The server's certificate must be valid for 127.0.0.1.
    pub fn with_tls(&self, config: Arc<ClientConfig>) -> Self {
        let connection = ClientConnection::new(config, "127.0.0.1".try_into().unwrap()).unwrap();
        Self::new(StreamOwned::new(connection, self.clone()))
    }

    /// Adds a Snappy compression layer.
    pub fn with_snappy(&self) -> Self {
        let reader = snap::read::FrameDecoder::new(self.clone());
        Self::new(ReadWritePair(reader, snap::write::FrameEncoder::new(self.clone())))
    }

    /// Adds a deflate compression layer.
    pub fn with_deflate(&self) -> Self {
        let reader = Inflater(self.clone(), DeflateDecoder::new(VecDeque::new()));
        Self::new(ReadWritePair(reader, DeflateEncoder::new(self.clone(), Default::default())))
    }
}

impl Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.lock().unwrap().read(buffer)
    }
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.lock().unwrap().flush()
    }
}

struct ReadWritePair<R, W>(R, W);

impl<R: Read, W> Read for ReadWritePair<R, W> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl<R, W: Write> Write for ReadWritePair<R, W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.1.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.1.flush()
    }
}

/// A deflate reader. flate2's own reader blocks on input while it still has buffered output.
struct Inflater(Stream, DeflateDecoder<VecDeque<u8>>);

impl Read for Inflater {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.1.get_ref().is_empty() {
            match self.0.read(buffer)? {
                0 => return Ok(0),
                len => self.1.write_all(&buffer[..len]).and_then(|()| self.1.flush())?,
            }
        }
        self.1.get_mut().read(buffer)
    }
}
