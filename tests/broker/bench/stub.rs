//! Two stub servers that measure the limits of the machine and of the generator. Each runs in its own
//! process.
//!
//! The floor server writes its input to a file and responds with OK. The null server stores nothing,
//! sends pre-encoded messages and ignores FINs. Neither parses commands: they know the load, whose
//! commands all have the same length.

mod log;
mod upstream;

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;

use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Poll, Token};
use nsq_broker_tests::{Broker, Nsqd};
use nsq_load::{Nsq, WireProtocol, Workload, body, format_topic_name};
use nsq_protocol::{MAGIC, MessageId, frame};
use nsq_settings::Acks;

use self::log::Log;
use self::upstream::Upstream;
use crate::load::{Load, Setup};
use crate::loads;
use crate::server::Server;

const CHUNK_LEN: usize = 256 << 10;
/// Holds a load's whole window, so that one fsync can cover it.
const FSYNC_CHUNK_LEN: usize = 2 << 20;
const LISTENER: Token = Token(usize::MAX);
/// The tokens of upstreams count down from this one.
const FIRST_UPSTREAM: usize = LISTENER.0 - 1;

/// Returns a builder that starts `program`, the benchmark's own executable, as the stub `server`.
pub fn configure_stub(program: &Path, server: Server, load: &Load) -> Nsqd {
    let uses_fsync = load.setup == Setup::Plain && load.acks != Acks::Local;
    Nsqd::new(program)
        .with_flag(format!("--stub={server}"))
        .with_flag(format!("--load={}", load.name))
        .with_flag(format!("--fsync={uses_fsync}"))
}

/// Starts floor servers in the roles of a sidecar, a leader and its followers, and returns them in
/// that order. Each responds once it and its upstreams have stored a command.
pub fn start_replicated_floor(floor: Nsqd, load: &Load, hub_count: u32) -> Vec<Broker> {
    let start_with_upstreams = |floor: Nsqd, upstreams: &[Broker]| {
        let addresses = upstreams.iter().map(|upstream| upstream.address("TCP"));
        (addresses
            .map(|address| format!("--upstream={}", load.environment.expose_address(address))))
        .fold(floor, Nsqd::with_flag)
        .start()
    };
    let hub = floor.clone().with_flag(format!("--fsync={}", load.acks == Acks::Hub));
    let mut brokers = Vec::from_iter((1..hub_count).map(|_| hub.clone().start()));
    brokers.insert(0, start_with_upstreams(hub, &brokers));
    brokers.insert(0, start_with_upstreams(floor, &brokers[..1]));
    brokers
}

/// Runs a stub server forever if this process was started through [`configure_stub`]. Otherwise returns at
/// once.
pub fn serve_if_requested() -> io::Result<()> {
    let list_values =
        |name| std::env::args().filter_map(move |flag| flag.strip_prefix(name).map(String::from));
    let get_value = |name| list_values(name).next_back().unwrap_or_default();
    let Some(load) = loads::list_loads().find(|load| load.name == get_value("--load=")) else {
        return Ok(());
    };
    let is_floor = get_value("--stub=") == Server::Floor.to_string();
    let uses_fsync = get_value("--fsync=") == "true";
    let path = Path::new(&get_value("--data-path=")).join("log");
    let log = is_floor.then(|| Log::create(&path, uses_fsync)).transpose()?;
    let chunk_len = if uses_fsync { FSYNC_CHUNK_LEN } else { CHUNK_LEN };
    let mut stub = Stub::new(load.workload, log, chunk_len);
    for address in list_values("--upstream=") {
        stub.upstreams.push(Upstream::connect(&address, &stub.command, stub.response.len())?);
    }
    stub.serve()
}

struct Stub {
    workload: Workload,
    log: Option<Log>,
    upstreams: Vec<Upstream>,
    command: Vec<u8>,
    response: Vec<u8>,
    clients: Vec<Client>,
    /// Input that has not been written to the log yet.
    input: Vec<u8>,
    filled: usize,
    /// Client indexes, each with a number of commands that await their responses.
    pending_responses: VecDeque<(usize, usize)>,
    /// The numbers of commands that were read, written to the log, and responded to.
    read_count: usize,
    written_count: usize,
    response_count: usize,
    published: u64,
}

struct Client {
    socket: TcpStream,
    /// The bytes still to be read of the current command, including the magic.
    bytes_missing: usize,
    role: Role,
}

#[derive(Clone, Copy)]
enum Role {
    Unknown,
    Producer,
    Subscribed,
    Ready { next: u64 },
    Closed,
}

impl Stub {
    fn new(workload: Workload, log: Option<Log>, chunk_len: usize) -> Self {
        let mut response = Vec::new();
        match workload.method.is_http() {
            true => response.extend(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nOK"),
            false => frame::encode_response(&mut response, frame::OK),
        }
        let body = body::build_template(&workload);
        Self {
            workload,
            log,
            upstreams: Vec::new(),
            command: Nsq.encode_publish(&format_topic_name(0), workload.method, &body),
            response,
            clients: Vec::new(),
            input: vec![0; chunk_len],
            filled: 0,
            pending_responses: VecDeque::new(),
            read_count: 0,
            written_count: 0,
            response_count: 0,
            published: 0,
        }
    }

    fn serve(mut self) -> io::Result<()> {
        let (mut poll, mut events) = (Poll::new()?, Events::with_capacity(1024));
        let mut listener = TcpListener::bind(([127, 0, 0, 1], 0).into())?;
        poll.registry().register(&mut listener, LISTENER, Interest::READABLE)?;
        for (index, upstream) in self.upstreams.iter_mut().enumerate() {
            upstream.register(poll.registry(), Token(FIRST_UPSTREAM - index))?;
        }
        eprintln!("HTTP: listening on {0}\nTCP: listening on {0}", listener.local_addr()?);
        let (template, mut frames) = (body::build_template(&self.workload), Vec::new());
        let copies = std::iter::repeat_n(&template[..], CHUNK_LEN.div_ceil(template.len()));
        frame::encode_messages(&mut frames, MessageId(0), 0, 1, copies);
        loop {
            poll.poll(&mut events, None)?;
            for token in events.iter().map(|event| event.token()) {
                if token.0 < self.clients.len() {
                    self.read(token.0)?;
                } else if token != LISTENER {
                    self.upstreams[FIRST_UPSTREAM - token.0].read_responses()?;
                }
                while let Some(Ok((mut socket, _))) = (token == LISTENER).then(|| listener.accept())
                {
                    socket.set_nodelay(true)?;
                    let token = Token(self.clients.len());
                    poll.registry().register(&mut socket, token, Interest::READABLE)?;
                    let magic = if self.workload.method.is_http() { 0 } else { MAGIC.len() };
                    let bytes_missing = magic + self.command.len();
                    self.clients.push(Client { socket, bytes_missing, role: Role::Unknown });
                }
            }
            self.commit_input()?;
            if self.workload.channels > 0 {
                self.deliver_messages(&mut frames);
            }
        }
    }

    fn read(&mut self, index: usize) -> io::Result<()> {
        loop {
            let (client, free_space) = (&mut self.clients[index], &mut self.input[self.filled..]);
            let (len, free_len) = (client.socket.read(free_space).unwrap_or(0), free_space.len());
            let text = free_space[..len].trim_prefix(MAGIC);
            client.role = match client.role {
                role if text.is_empty() => role,
                Role::Unknown if text.starts_with(b"SUB") => {
                    send(&mut client.socket, &self.response);
                    Role::Subscribed
                }
                Role::Unknown => Role::Producer,
                Role::Subscribed => Role::Ready { next: 0 },
                role => role,
            };
            if let Role::Unknown | Role::Producer = client.role {
                let commands = len.saturating_sub(client.bytes_missing) / self.command.len()
                    + usize::from(len >= client.bytes_missing);
                client.bytes_missing = client.bytes_missing + commands * self.command.len() - len;
                self.published += (commands * self.workload.method.batch_size()) as u64;
                self.pending_responses.push_back((index, commands));
                self.read_count += commands;
                self.filled += len;
            }
            if len < free_len {
                return Ok(());
            }
            self.commit_input()?;
        }
    }

    /// Forwards and writes all buffered input, then responds to the commands that are stored
    /// everywhere.
    fn commit_input(&mut self) -> io::Result<()> {
        let command_count = self.read_count - self.written_count;
        self.upstreams.iter_mut().try_for_each(|upstream| upstream.send_commands(command_count))?;
        if let Some(log) = &mut self.log {
            log.write(&self.input[..self.filled])?;
            if command_count > 0 {
                log.flush()?;
            }
        }
        (self.filled, self.written_count) = (0, self.read_count);
        let upstream_counts = self.upstreams.iter().map(Upstream::count_responses);
        let stored_count = upstream_counts.fold(self.written_count, usize::min);
        while let Some((index, count)) = (self.pending_responses)
            .pop_front_if(|(_, count)| self.response_count + *count <= stored_count)
        {
            send(&mut self.clients[index].socket, &self.response.repeat(count));
            self.response_count += count;
        }
        Ok(())
    }

    fn deliver_messages(&mut self, frames: &mut [u8]) {
        let frame_len = frame::MESSAGE_HEADER_LEN + self.workload.body_len;
        for Client { socket, role, .. } in &mut self.clients {
            while let Role::Ready { next: number } = role
                && *number < self.published
            {
                let mut len = 0;
                for frame in frames.chunks_mut(frame_len).take((self.published - *number) as usize)
                {
                    body::write_sequence_number(
                        &self.workload,
                        &mut frame[frame::MESSAGE_HEADER_LEN..],
                        *number,
                    );
                    (*number, len) = (*number + 1, len + frame_len);
                }
                if !send(socket, &frames[..len]) {
                    *role = Role::Closed;
                }
            }
        }
    }
}

/// Writes all of `bytes`, spinning while the socket is full, because the generator always reads.
/// Returns whether the socket is still open.
fn send(socket: &mut TcpStream, mut bytes: &[u8]) -> bool {
    while !bytes.is_empty() {
        match socket.write(bytes) {
            Ok(len) => bytes = &bytes[len..],
            Err(error) if error.kind() == ErrorKind::WouldBlock => std::thread::yield_now(),
            Err(_) => return false,
        }
    }
    true
}
