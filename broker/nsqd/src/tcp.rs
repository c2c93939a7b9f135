//! The TCP protocol's connection: socket I/O, heartbeats and stream upgrades. The `session` module
//! executes the commands.

mod front;
mod identify;
mod session;
mod waiting_publishes;

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use nsq_auth::Principal;
use nsq_memory::MemoryPressure;
use nsq_net::SocketAddrs;
use nsq_protocol::{CompressedStream, ErrorCode, MAGIC, frame};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, Sleep, sleep, timeout};

use crate::Broker;
use crate::buffers::{InputBuffer, OutputBuffer};
use crate::limits::{ReadThrottle, StallTimeout};
use crate::listener::Stream;
pub use front::{serve_front, serve_tunnel};
use identify::Upgrade;
use session::Session;

const MAGIC_TIMEOUT: Duration = Duration::from_secs(5);

/// How long a client has to read the pending responses and complete a TLS or compression upgrade.
const UPGRADE_TIMEOUT: Duration = Duration::from_secs(10);

/// How long a closing connection has to read its last responses.
const LINGER_TIMEOUT: Duration = Duration::from_secs(1);

/// Input is not read while this many response bytes are pending. Under `High` memory pressure, any
/// pending response stops the reading.
const MAX_PENDING_RESPONSE_BYTES: usize = 64 << 10;

/// A connection yields after executing this much input, so that consumers receive its messages
/// while they are still cached in memory.
const YIELD_INTERVAL_BYTES: usize = 256 << 10;

/// How often a connection without heartbeats shrinks its buffers.
const SHRINK_INTERVAL: Duration = Duration::from_secs(30);

/// Serves a client until it disconnects or causes a fatal error.
pub fn serve(
    broker: Arc<Broker>,
    stream: Stream,
    addresses: SocketAddrs,
) -> impl Future<Output = ()> {
    serve_client(broker, stream, addresses, None)
}

/// Like [`serve`]. The client is identified by its address, unless `tunnel_principal` is set.
async fn serve_client(
    broker: Arc<Broker>,
    stream: Stream,
    addresses: SocketAddrs,
    tunnel_principal: Option<Arc<Principal>>,
) {
    let mut connection = Connection {
        stream,
        input: InputBuffer::new(Vec::new(), broker.memory().clone()),
        output: OutputBuffer::new(broker.memory().clone()),
        read_throttle: ReadThrottle::new(broker.memory().clone()),
        stall_timeout: StallTimeout::new(broker.memory().clone()),
        session: Session::new(broker, addresses, tunnel_principal),
        timer: Box::pin(sleep(MAGIC_TIMEOUT)),
        last_input_time: Instant::now(),
        last_heartbeat_time: Instant::now(),
        bytes_since_yield: 0,
    };
    let mut result = connection.run().await;
    if result.is_ok() && connection.session.has_waiting_publishes() {
        result = Box::pin(connection.wait_for_publishes()).await;
    }
    match result {
        Ok(()) => _ = timeout(LINGER_TIMEOUT, connection.close()).await,
        Err(error) => tracing::debug!(%error, client = %addresses.remote, "connection lost"),
    }
}

/// Encodes the error frame for a connection that is rejected before its first command.
pub fn encode_rejection(cause: String) -> Vec<u8> {
    let mut response = Vec::new();
    frame::encode_error(&mut response, &ErrorCode::Invalid.with_cause(cause));
    response
}

/// One client's stream, buffers and timers.
struct Connection {
    stream: Stream,
    input: InputBuffer,
    output: OutputBuffer,
    read_throttle: ReadThrottle,
    /// Runs while the client does not read its output.
    stall_timeout: StallTimeout,
    session: Session,
    timer: Pin<Box<Sleep>>,
    last_input_time: Instant,
    last_heartbeat_time: Instant,
    /// The bytes of input executed since this task last yielded.
    bytes_since_yield: usize,
}

/// What the connection's loop handles next.
enum Event {
    Input,
    Timer,
    OutOfMemory,
    Closed,
}

impl Connection {
    /// Runs the connection's event loop. `Ok` means that it should be closed gracefully.
    async fn run(&mut self) -> io::Result<()> {
        let mut magic = [0; 4];
        timeout(MAGIC_TIMEOUT, self.stream.read_exact(&mut magic)).await??;
        if magic != *MAGIC {
            self.session.send_fatal_error(&ErrorCode::BadProtocol.with_cause(""));
            return Ok(());
        }
        if let Err(error) = Box::pin(self.session.check_address()).await {
            self.session.send_fatal_error(&error);
            return Ok(());
        }
        self.reset_timer();
        loop {
            match poll_fn(|cx| self.poll_event(cx)).await? {
                Event::Input => {
                    let heartbeat_interval = self.session.heartbeat_interval();
                    match self.session.execute(self.input.unread()).await {
                        Ok(0) if !self.session.is_suspended() => {}
                        Ok(len) => {
                            self.input.consume(len);
                            self.read_throttle.complete();
                            self.bytes_since_yield += len;
                        }
                        Err(error) => {
                            self.session.send_fatal_error(&error);
                            return Ok(());
                        }
                    }
                    if let Some(upgrade) = self.session.take_upgrade() {
                        Box::pin(timeout(UPGRADE_TIMEOUT, self.upgrade(upgrade))).await??;
                    }
                    self.last_input_time = Instant::now();
                    if self.session.heartbeat_interval() != heartbeat_interval {
                        self.last_heartbeat_time = self.last_input_time;
                        self.reset_timer();
                    }
                    if self.bytes_since_yield >= YIELD_INTERVAL_BYTES {
                        self.bytes_since_yield = 0;
                        tokio::task::yield_now().await;
                    }
                }
                Event::Timer => self.handle_timer()?,
                Event::OutOfMemory => {
                    self.reject_input();
                    return Ok(());
                }
                Event::Closed => return Ok(()),
            }
        }
    }

    /// Sends replies and heartbeats, but reads no input, until no publish is waiting.
    async fn wait_for_publishes(&mut self) -> io::Result<()> {
        self.session.unsubscribe();
        self.discard_input();
        poll_fn(|cx| {
            loop {
                self.session.poll_waiting_publishes(cx);
                _ = self.poll_write(cx)?;
                if !self.session.has_waiting_publishes() {
                    return Poll::Ready(Ok(()));
                }
                ready!(self.timer.as_mut().poll(cx));
                self.handle_timer()?;
            }
        })
        .await
    }

    /// Rejects the partly read command for lack of memory, with that command's error code.
    fn reject_input(&mut self) {
        let code = match self.input.unread() {
            [b'P', b'U', b'B', ..] => ErrorCode::PubFailed,
            [b'M', b'P', b'U', b'B', ..] => ErrorCode::MpubFailed,
            [b'D', b'P', b'U', b'B', ..] => ErrorCode::DpubFailed,
            _ => ErrorCode::Invalid,
        };
        if code != ErrorCode::Invalid {
            let broker = self.session.broker();
            broker.record_rejection(&broker.memory().create_error().into());
        }
        let error = self.session.broker().memory().create_error();
        self.session.send_fatal_error(&code.with_cause(error.to_string()));
    }

    /// Wraps the stream in TLS and then in compression. Each layer starts at the byte after the
    /// previous response, and is confirmed with `OK`.
    async fn upgrade(&mut self, upgrade: Upgrade) -> io::Result<()> {
        let broker = self.session.broker().clone();
        if let Some(acceptor) = broker.access().tls_acceptor().filter(|_| upgrade.tls) {
            let (stream, handshake) = acceptor.accept(self.take_stream().await?).await?;
            self.stream = Box::new(stream);
            self.session.record_tls_handshake(handshake);
            self.session.push_response(frame::OK);
        }
        if let Some(compression) = upgrade.compression {
            self.stream = Box::new(CompressedStream::new(self.take_stream().await?, compression));
            self.session.push_response(frame::OK);
        }
        Ok(())
    }

    /// Flushes the output and takes the stream, with any unread input prepended to it.
    async fn take_stream(&mut self) -> io::Result<Stream> {
        poll_fn(|cx| self.poll_write(cx)).await?;
        let stream = std::mem::replace(&mut self.stream, Box::new(tokio::io::empty()));
        if self.input.unread().is_empty() {
            return Ok(stream);
        }
        let unread_input = io::Cursor::new(self.input.take_unread());
        let (reader, writer) = tokio::io::split(stream);
        Ok(Box::new(tokio::io::join(unread_input.chain(reader), writer)))
    }

    /// Writes pending output, and waits for the next event.
    fn poll_event(&mut self, cx: &mut Context) -> Poll<io::Result<Event>> {
        if !self.session.poll_waiting_publishes(cx) || self.session.poll_revocation(cx).is_ready() {
            return Poll::Ready(Ok(Event::Closed));
        }
        if self.poll_write(cx)?.is_pending()
            && let Poll::Ready(error) = self.stall_timeout.poll_expired(cx)
        {
            self.session.send_fatal_error(
                &ErrorCode::Invalid.with_cause(format!("the client is not reading, and {error}")),
            );
            return Poll::Ready(Err(io::Error::other(error)));
        }
        if self.session.is_subscription_cancelled() {
            return Poll::Ready(Ok(Event::Closed));
        }
        // Poll input before the timer, so that a delay in the broker is not taken for a missed
        // heartbeat.
        let is_timer_overdue =
            self.timer.is_elapsed() && self.last_input_time > self.timer.deadline();
        let (response_len, buffered_len) =
            (self.session.pending_response_len(), self.input.unread().len());
        let read_input = |cx: &mut Context| self.input.poll_fill(cx, &mut self.stream);
        let can_execute = !is_timer_overdue
            && !self.session.is_blocked()
            && (response_len == 0
                || response_len < MAX_PENDING_RESPONSE_BYTES
                    && !self.session.broker().memory().has_reached(MemoryPressure::High));
        if can_execute && self.session.is_suspended() {
            return Poll::Ready(Ok(Event::Input));
        }
        if can_execute
            && let Poll::Ready(read_result) = self.read_throttle.poll(cx, buffered_len, read_input)
        {
            let Ok(is_open) = read_result else { return Poll::Ready(Ok(Event::OutOfMemory)) };
            return Poll::Ready(Ok(if is_open? { Event::Input } else { Event::Closed }));
        }
        self.timer.as_mut().poll(cx).map(|()| Ok(Event::Timer))
    }

    /// Writes responses and messages until none is pending.
    fn poll_write(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        let unsent_len = self.output.unsent_len();
        let write_result = self.output.poll_drain(cx, &mut self.stream, |cx, buffer| {
            self.stall_timeout.restart();
            self.session.take_output(cx, buffer);
        });
        if self.output.unsent_len() < unsent_len {
            self.stall_timeout.restart();
        }
        write_result
    }

    /// Sends a heartbeat and shrinks the buffers when due. Fails if the client has timed out.
    fn handle_timer(&mut self) -> io::Result<()> {
        let (now, interval) = (Instant::now(), self.session.heartbeat_interval());
        if self.session.has_waiting_publishes() {
            // The client may be blocked, by back-pressure or in a synchronous publish.
            self.last_input_time = now;
        }
        if interval.is_some_and(|interval| now >= self.last_input_time + 2 * interval) {
            return Err(io::Error::new(
                io::ErrorKind::TimedOut,
                "no input for two heartbeat intervals",
            ));
        }
        if now >= self.last_heartbeat_time + interval.unwrap_or(SHRINK_INTERVAL) {
            self.last_heartbeat_time = now;
            self.input.shrink();
            self.output.shrink();
            self.session.shrink_responses();
            if interval.is_some() {
                self.session.push_heartbeat();
            }
        }
        self.reset_timer();
        Ok(())
    }

    /// Sets the timer to the next heartbeat or to the idle deadline, whichever is earlier.
    fn reset_timer(&mut self) {
        let deadline = match self.session.heartbeat_interval() {
            Some(interval) => {
                (self.last_heartbeat_time + interval).min(self.last_input_time + 2 * interval)
            }
            None => self.last_heartbeat_time + SHRINK_INTERVAL,
        };
        self.timer.as_mut().reset(deadline);
    }

    /// Frees the input buffer, and releases the read throttle's lock.
    fn discard_input(&mut self) {
        drop(self.input.take_unread());
        self.read_throttle = ReadThrottle::new(self.session.broker().memory().clone());
    }

    /// Flushes the output and discards the remaining input. Closing with unread input would reset
    /// the connection, which can discard the last response.
    async fn close(&mut self) -> io::Result<()> {
        self.session.unsubscribe();
        self.discard_input();
        poll_fn(|cx| self.poll_write(cx)).await?;
        self.stream.shutdown().await?;
        while poll_fn(|cx| self.input.poll_fill(cx, &mut self.stream)).await? {
            self.input.consume(self.input.unread().len());
        }
        Ok(())
    }
}
