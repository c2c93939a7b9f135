//! A floor server's connection to another, which stores a replica of its input.

use std::io::{self, ErrorKind, Read, Write};

use mio::net::TcpStream;
use mio::{Interest, Registry, Token};
use nsq_protocol::MAGIC;

/// A blocking socket, which is read only when it is readable.
pub struct Upstream {
    socket: TcpStream,
    command_len: usize,
    /// Copies of the load's command.
    commands: Vec<u8>,
    response_len: usize,
    received_len: usize,
}

impl Upstream {
    /// Connects to the floor at `address`, which answers each `command` with `response_len` bytes.
    pub fn connect(address: &str, command: &[u8], response_len: usize) -> io::Result<Self> {
        let mut socket = TcpStream::from_std(std::net::TcpStream::connect(address)?);
        socket.set_nodelay(true)?;
        socket.write_all(MAGIC)?;
        let (command_len, commands) = (command.len(), command.into());
        Ok(Self { socket, command_len, commands, response_len, received_len: 0 })
    }

    /// Reports responses under `token`.
    pub fn register(&mut self, registry: &Registry, token: Token) -> io::Result<()> {
        registry.register(&mut self.socket, token, Interest::READABLE)
    }

    /// Sends `count` commands with one system call.
    pub fn send_commands(&mut self, count: usize) -> io::Result<()> {
        while self.commands.len() < count * self.command_len {
            self.commands.extend_from_within(..);
        }
        self.socket.write_all(&self.commands[..count * self.command_len])
    }

    /// Reads the responses that have arrived. No load's window holds more than fit in one read.
    pub fn read_responses(&mut self) -> io::Result<()> {
        let len = self.socket.read(&mut [0; 4096])?;
        self.received_len += len;
        if len == 0 { Err(ErrorKind::UnexpectedEof.into()) } else { Ok(()) }
    }

    /// Returns the number of commands that the upstream has acknowledged.
    pub fn count_responses(&self) -> usize {
        self.received_len / self.response_len
    }
}
