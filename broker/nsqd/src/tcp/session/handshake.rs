//! The commands that are valid before a subscription: IDENTIFY, AUTH and SUB.

use std::time::Duration;

use nsq_auth::ClientAction;
use nsq_catalog::CatalogKey;
use nsq_protocol::{Command, Error, ErrorCode, frame};
use nsq_queue::ConsumerOptions;
use tokio::time::sleep;

use super::Session;

use crate::clock::to_nanos;
use crate::services::ClientState;

use crate::services::TlsHandshake;
use crate::tcp::identify::{Upgrade, parse_identify};

/// Longer IDENTIFY strings are truncated, so that a client cannot store megabytes in `/stats`.
const MAX_LABEL_CHARS: usize = 256;

/// Delays the response to a failed SUB. go-nsq reconnects immediately, which would add load to a
/// broker that is already at a limit.
const SUB_REJECTION_DELAY: Duration = Duration::from_secs(1);

impl Session {
    /// Executes a command, other than a publish, that precedes the subscription.
    pub(super) async fn execute_handshake_command(
        &mut self,
        command: Command<'_>,
    ) -> Result<(), Error> {
        if !matches!(command, Command::Identify(_)) {
            self.check_tls()?;
        }
        match command {
            Command::Nop => Ok(()),
            Command::Identify(body) => self.identify(body),
            Command::Auth(secret) => self.authenticate(secret).await,
            Command::Sub { topic, channel } => {
                let result = self.subscribe(topic, channel).await;
                if self.is_denied
                    || result.as_ref().is_err_and(|error| error.code == ErrorCode::SubFailed)
                {
                    sleep(SUB_REJECTION_DELAY).await;
                }
                result
            }
            _ => Err(ErrorCode::Invalid.with_cause("this command is valid only after SUB")),
        }
    }

    /// Executes IDENTIFY.
    fn identify(&mut self, body: &[u8]) -> Result<(), Error> {
        let request = parse_identify(body)?;
        self.client_options.negotiate(&request, self.broker.options())?;

        let truncate_label = |text: &Option<String>| {
            text.iter().flat_map(|text| text.chars()).take(MAX_LABEL_CHARS).collect()
        };
        let mut client = self.registration.lock_info();
        (client.client_id, client.hostname) =
            (truncate_label(&request.client_id), truncate_label(&request.hostname));
        (client.topology_region, client.topology_zone) =
            (truncate_label(&request.topology_region), truncate_label(&request.topology_zone));
        (client.user_agent, client.sample_rate) =
            (truncate_label(&request.user_agent), self.client_options.sample_rate().unwrap_or(0));

        if request.feature_negotiation != Some(true) {
            frame::encode_response(&mut self.responses, frame::OK);
            return Ok(());
        }
        let mut response = self.client_options.create_response(&request, &self.broker)?;
        if let Some(upgrade) = Upgrade::from_response(&response) {
            // Nested layers would let one connection allocate unbounded memory.
            if client.compression.is_some() || (upgrade.tls && client.tls.is_some()) {
                return Err(
                    ErrorCode::IdentifyFailed.with_cause("the connection is already upgraded")
                );
            }
            self.compression_permit = upgrade
                .compression
                .and_then(|compression| self.broker.compression_budget().try_reserve(compression));
            if self.compression_permit.is_some() {
                client.compression = upgrade.compression;
            } else if upgrade.compression.is_some() {
                tracing::warn!(client = %self.client.addresses.remote, "compression declined: its memory budget is exhausted");
                (response.snappy, response.deflate) = (false, false);
            }
        }
        self.upgrade = Upgrade::from_response(&response);
        let response = serde_json::to_vec(&response).expect("IdentifyResponse is serializable");
        frame::encode_response(&mut self.responses, &response);
        Ok(())
    }

    /// Records that the connection was upgraded to TLS.
    pub fn record_tls_handshake(&mut self, handshake: TlsHandshake) {
        self.registration.lock_info().tls = Some(Box::new(handshake));
        self.has_tls = true;
    }

    /// Executes SUB.
    async fn subscribe(&mut self, topic: &str, channel: &str) -> Result<(), Error> {
        if self.client_options.heartbeat_interval().is_none() {
            return Err(ErrorCode::Invalid.with_cause("SUB requires heartbeats to be enabled"));
        }
        self.authorize(topic, ClientAction::Subscribe { channel }).await?;
        self.broker.create_channels_from_lookupd(topic).await;
        let key = CatalogKey::for_channel(topic, channel);
        self.broker
            .admit_creation(&self.client, &key)
            .map_err(|error| ErrorCode::SubFailed.with_cause(error.to_string()))?;
        let consumer_kind = nsq_queue::ConsumerKind::Client(ConsumerOptions {
            connection_id: self.registration.connection_id(),
            timeout: to_nanos(self.client_options.msg_timeout()),
            sample_rate: self.client_options.sample_rate(),
        });
        let subscription = self.broker.subscribe(topic, channel, consumer_kind);
        let subscription =
            subscription.map_err(|error| ErrorCode::SubFailed.with_cause(error.to_string()))?;

        let options = self.broker.options();
        let identity = self.registration.create_identity(self.broker.node().name());
        let consumer_count = subscription.with_topic(|topic, key, _| {
            topic.set_client_identity(key, identity);
            if !options.stats.e2e_processing_latency_percentiles.is_empty() {
                let window = to_nanos(options.stats.e2e_processing_latency_window_time);
                topic.enable_latency_tracking(key, window);
            }
            topic.count_clients(channel)
        });
        let limit = options.max_channel_consumers;
        if limit > 0 && consumer_count > Some(limit) {
            return Err(ErrorCode::SubFailed
                .with_cause(format!("the channel has reached --max-channel-consumers ({limit})")));
        }
        self.subscription = Some(subscription);
        self.watch_access();
        self.transition_to(ClientState::Subscribed, frame::OK);
        Ok(())
    }
}
