//! A client's protocol state, and the execution of its commands. Consecutive publishes, and
//! consecutive FINs and REQs, are batched into one operation on the topic.

mod authorization;
mod consume;
mod handshake;
mod publish;
mod responses;

use std::sync::Arc;
use std::time::Duration;

use nsq_auth::Principal;
use nsq_net::SocketAddrs;
use nsq_peer::Settlement;
use nsq_protocol::{Command, CommandParser, Error, ErrorCode, frame};
use tokio_util::task::AbortOnDropHandle;

use super::identify::{ClientOptions, Upgrade};
use super::waiting_publishes::WaitingPublishes;
use crate::Broker;
use crate::broker::Client;
use crate::limits::CompressionPermit;
use crate::services::Subscription;
use crate::services::{AccessDenied, ClientRegistration, ClientState, PublishCache};
use crate::worker::TopicHandle;
use authorization::Login;
use publish::PendingPublishes;

/// Bounds the memory of a producer that uses many topics.
const MAX_CACHED_TOPIC_COUNT: usize = 64;

/// The protocol state of one connection.
pub struct Session {
    broker: Arc<Broker>,
    client: Client,
    /// The client was authenticated elsewhere, and its stream is encrypted.
    is_tunneled: bool,
    publish_cache: PublishCache,
    /// Completes when the address or the subscription is denied. A task adds no cost per message.
    revocation: Option<AbortOnDropHandle<AccessDenied>>,
    /// The connection ends with a denial, which is logged already.
    is_denied: bool,
    registration: ClientRegistration,
    parser: CommandParser,
    client_options: ClientOptions,
    state: ClientState,
    /// Set by IDENTIFY if the following bytes belong to a new TLS or compression layer.
    upgrade: Option<Upgrade>,
    has_tls: bool,
    compression_permit: Option<CompressionPermit>,
    login: Option<Box<Login>>,
    subscription: Option<Subscription>,
    is_subscription_cancelled: bool,
    /// Caches the topic of the last publish, to skip its lookup.
    last_topic: Option<Arc<TopicHandle>>,
    /// FINs and REQs that are not applied to the channel yet.
    settlements: Vec<Settlement>,
    /// Encoded response and error frames that are not in the output buffer yet. They follow the
    /// replies of `waiting_publishes`.
    responses: Vec<u8>,
    waiting_publishes: WaitingPublishes,
    suspension: Option<Suspension>,
}

/// The reason that a complete command was not executed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Suspension {
    /// Too many publishes are waiting.
    Full,
    /// IDENTIFY, AUTH and SUB wait for all earlier publishes, so that no upgrade or message
    /// precedes their replies.
    Handshake,
}

impl Session {
    /// Creates the session of a new connection, and registers the client for `/stats`.
    pub fn new(
        broker: Arc<Broker>,
        addresses: SocketAddrs,
        tunnel_principal: Option<Arc<Principal>>,
    ) -> Self {
        let is_tunneled = tunnel_principal.is_some();
        let principal = tunnel_principal
            .unwrap_or_else(|| broker.access().allowlist().get_default_principal(&addresses));
        Self {
            client: Client { principal, addresses },
            is_tunneled,
            publish_cache: PublishCache::new(
                broker.catalog().watch_access_changes(),
                MAX_CACHED_TOPIC_COUNT,
            ),
            revocation: None,
            is_denied: false,
            registration: broker
                .clients()
                .register(addresses.remote, broker.node().clock().now().wall),
            parser: CommandParser::new(broker.options().size_limits()),
            client_options: ClientOptions::new(broker.options()),
            state: ClientState::Init,
            upgrade: None,
            has_tls: false,
            compression_permit: None,
            login: None,
            subscription: None,
            is_subscription_cancelled: false,
            last_topic: None,
            settlements: Vec::new(),
            responses: Vec::new(),
            waiting_publishes: WaitingPublishes::default(),
            suspension: None,
            broker,
        }
    }

    /// The broker that the client is connected to.
    pub fn broker(&self) -> &Arc<Broker> {
        &self.broker
    }

    /// The heartbeat interval, or `None` if heartbeats are disabled.
    pub fn heartbeat_interval(&self) -> Option<Duration> {
        self.client_options.heartbeat_interval()
    }

    /// Takes the upgrade that the last IDENTIFY negotiated.
    pub fn take_upgrade(&mut self) -> Option<Upgrade> {
        self.upgrade.take()
    }

    /// Whether the channel was deleted or the broker is shutting down.
    pub fn is_subscription_cancelled(&self) -> bool {
        self.is_subscription_cancelled
    }

    /// Ends the subscription, which requeues its in-flight messages.
    pub fn unsubscribe(&mut self) {
        (self.subscription, self.revocation) = (None, None);
    }

    /// Whether [`Self::execute`] must not be called until some waiting publishes have completed.
    #[inline]
    pub fn is_blocked(&self) -> bool {
        self.has_waiting_publishes()
            && (self.suspension == Some(Suspension::Handshake)
                || self.waiting_publishes.is_full(self.broker.memory()))
    }

    /// Whether the last [`Self::execute`] left complete commands in its input.
    #[inline]
    pub fn is_suspended(&self) -> bool {
        self.suspension.is_some()
    }

    /// Executes the complete commands in `input` until the session is blocked, and returns their
    /// length. Any error is fatal.
    pub async fn execute(&mut self, input: &[u8]) -> Result<usize, Error> {
        let mut remaining = input;
        let mut pending_publishes: Option<PendingPublishes> = None;
        self.suspension = None;
        let outcome = loop {
            let executed_len = input.len() - remaining.len();
            let command = match self.parser.parse(remaining) {
                Ok(Some((command, len))) => {
                    remaining = &remaining[len..];
                    command
                }
                Ok(None) => break Ok(executed_len),
                Err(error) => break Err(error),
            };
            let (topic, bodies, delay, error_code) = match command {
                Command::Pub { topic, message } => (topic, message, 0, ErrorCode::PubFailed),
                Command::Mpub { topic, messages } => (topic, messages, 0, ErrorCode::MpubFailed),
                Command::Dpub { topic, delay_ms, message } => match self.validate_delay(delay_ms) {
                    Ok(delay) => (topic, message, delay, ErrorCode::DpubFailed),
                    Err(error) => break Err(error),
                },
                command => {
                    if let Some(pending_publishes) = pending_publishes.take() {
                        self.publish(pending_publishes).await?;
                    }
                    if self.state == ClientState::Init {
                        if self.has_waiting_publishes() && !matches!(command, Command::Nop) {
                            self.suspension = Some(Suspension::Handshake);
                            break Ok(executed_len);
                        }
                        Box::pin(self.execute_handshake_command(command)).await?;
                        match self.upgrade {
                            Some(_) => break Ok(input.len() - remaining.len()),
                            None => continue,
                        }
                    }
                    match self.execute_consumer_command(command) {
                        Ok(()) => continue,
                        Err(error) => break Err(error),
                    }
                }
            };
            if let Some(previous) =
                pending_publishes.take_if(|previous| !previous.accepts(topic, delay))
            {
                self.publish(previous).await?;
            }
            if pending_publishes.is_none() && executed_len > 0 && self.is_blocked() {
                self.suspension = Some(Suspension::Full);
                break Ok(executed_len);
            }
            pending_publishes
                .get_or_insert(PendingPublishes::new(topic, delay, error_code))
                .push(bodies);
        };
        self.apply_settlements();
        if let Some(pending_publishes) = pending_publishes {
            self.publish(pending_publishes).await?;
        }
        outcome
    }

    /// Moves to `state`, and queues the `response` that confirms it.
    fn transition_to(&mut self, state: ClientState, response: &[u8]) {
        self.state = state;
        self.registration.lock_info().state = state;
        frame::encode_response(&mut self.responses, response);
    }
}
