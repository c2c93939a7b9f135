//! A non-blocking socket with an input buffer.

use std::io::{ErrorKind, Read, Write};

use anyhow::{bail, ensure};
use mio::event::Event;
use mio::net::TcpStream;
use mio::{Interest, Registry, Token};

/// Large enough to make system calls cheap, and small enough to stay in the CPU's cache.
pub const CHUNK_LEN: usize = 256 * 1024;

/// The initial size of the input buffer, which doubles whenever a read fills it.
const INITIAL_INPUT_LEN: usize = 1024;

/// A non-blocking socket and its unparsed input.
pub struct Connection {
    socket: TcpStream,
    input: Vec<u8>,
    filled: usize,
    readable: bool,
    writable: bool,
}

impl Connection {
    /// Makes `socket` non-blocking, and registers it under `token`.
    pub fn new(
        socket: std::net::TcpStream,
        registry: &Registry,
        token: Token,
    ) -> anyhow::Result<Self> {
        socket.set_nonblocking(true)?;
        let mut socket = TcpStream::from_std(socket);
        registry.register(&mut socket, token, Interest::READABLE | Interest::WRITABLE)?;
        let input = vec![0; INITIAL_INPUT_LEN];
        Ok(Self { socket, input, filled: 0, readable: false, writable: true })
    }

    /// Records the readiness that `event` reports.
    pub fn record_readiness(&mut self, event: &Event) {
        self.readable |= event.is_readable();
        self.writable |= event.is_writable();
    }

    /// Returns whether the socket may have unread data.
    pub fn is_readable(&self) -> bool {
        self.readable
    }

    /// Returns whether the socket may accept more data.
    pub fn is_writable(&self) -> bool {
        self.writable
    }

    /// Reads once if the socket is readable, then calls `parse`, which advances the slice past the
    /// bytes it consumes.
    pub fn read(
        &mut self,
        parse: impl FnOnce(&mut &[u8]) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        if !self.readable {
            return Ok(());
        }
        match self.socket.read(&mut self.input[self.filled..]) {
            Ok(0) => bail!("the broker closed a connection"),
            Ok(len) => self.filled += len,
            Err(error) => ensure!(error.kind() == ErrorKind::WouldBlock, error),
        }
        self.readable = self.filled == self.input.len();
        let mut rest = &self.input[..self.filled];
        parse(&mut rest)?;
        let unparsed = self.filled - rest.len()..self.filled;
        self.filled = unparsed.len();
        self.input.copy_within(unparsed, 0);
        if self.readable && self.input.len() < CHUNK_LEN.max(2 * self.filled) {
            self.input.resize(2 * self.input.len(), 0);
        }
        Ok(())
    }

    /// Writes as much of `bytes` as the socket accepts, and returns that length.
    pub fn write(&mut self, bytes: &[u8]) -> anyhow::Result<usize> {
        if !self.writable || bytes.is_empty() {
            return Ok(0);
        }
        let written = match self.socket.write(bytes) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
            written => written?,
        };
        self.writable = written == bytes.len();
        Ok(written)
    }
}
