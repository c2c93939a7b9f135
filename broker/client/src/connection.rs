//! Connects to a broker and performs the handshake: IDENTIFY, TLS, compression, AUTH and SUB.

use std::time::Duration;

use anyhow::{Context, ensure};
use nsq_protocol::{
    Bodies, CompressedStream, Compression, Identify, IdentifyResponse, MAGIC, name,
};
use tokio::io::AsyncWriteExt;

use crate::frame_reader::read_response;
use crate::{Client, Config, Stream, tls, with_timeout};

/// A connection whose handshake is complete. No later bytes have been read from it.
pub struct Connection {
    pub stream: Stream,
    /// The highest RDY count that the broker accepts.
    pub max_rdy_count: u32,
}

impl Client {
    /// Opens a connection for publishing. Heartbeats are disabled, so it may stay idle.
    pub async fn connect(&self, address: &str) -> anyhow::Result<Connection> {
        self.open_connection(address, None).await
    }

    /// Opens a connection that is subscribed to `channel` of `topic`, at RDY 0.
    pub async fn subscribe(
        &self,
        address: &str,
        topic: &str,
        channel: &str,
    ) -> anyhow::Result<Connection> {
        check_name(topic)?;
        check_name(channel)?;
        self.open_connection(address, Some(format!("SUB {topic} {channel}\n"))).await
    }

    async fn open_connection(
        &self,
        address: &str,
        subscribe: Option<String>,
    ) -> anyhow::Result<Connection> {
        let Config { dial_timeout, read_timeout, ref local_addr, .. } = *self.config;
        let connect = async {
            let dial = match local_addr {
                Some(local_address) => self.dial.dial_from(local_address, address),
                None => self.dial.dial(address),
            };
            let stream = with_timeout("connecting", dial_timeout, dial).await??;
            with_timeout(
                "the handshake",
                read_timeout,
                self.perform_handshake(address, stream, subscribe),
            )
            .await?
        };
        connect.await.with_context(|| format!("cannot connect to {address}"))
    }

    async fn perform_handshake(
        &self,
        address: &str,
        mut stream: Stream,
        subscribe: Option<String>,
    ) -> anyhow::Result<Connection> {
        let mut identify = [&MAGIC[..], b"IDENTIFY\n"].concat();
        Bodies::push(
            &mut identify,
            &serde_json::to_vec(&self.build_identify(subscribe.is_some()))?,
        );
        let negotiated: IdentifyResponse =
            serde_json::from_slice(&send_command(&mut stream, &identify).await?)
                .context("invalid response to IDENTIFY")?;

        if let Some(connector) = &self.tls {
            ensure!(negotiated.tls_v1, "tls_v1 is set, but the broker offers no TLS");
            stream = tls::start_tls(connector, self.dial.server_name(address), stream).await?;
            read_response(&mut stream).await?;
        }
        let deflate =
            negotiated.deflate.then_some(Compression::Deflate { level: negotiated.deflate_level });
        if let Some(compression) = deflate.or(negotiated.snappy.then_some(Compression::Snappy)) {
            stream = Box::new(CompressedStream::new(stream, compression));
            read_response(&mut stream).await?;
        }
        if negotiated.auth_required {
            let secret = self.config.auth_secret.as_ref();
            let secret = secret.context("the broker requires AUTH; set the option auth_secret")?;
            let mut auth = b"AUTH\n".to_vec();
            Bodies::push(&mut auth, secret.as_bytes());
            send_command(&mut stream, &auth).await?;
        }
        if let Some(subscribe) = subscribe {
            send_command(&mut stream, subscribe.as_bytes()).await?;
        }
        Ok(Connection { stream, max_rdy_count: negotiated.max_rdy_count })
    }

    fn build_identify(&self, has_heartbeats: bool) -> Identify {
        let (config, to_millis) = (&self.config, |duration: Duration| duration.as_millis() as i64);
        Identify {
            client_id: Some(config.client_id.clone()),
            hostname: Some(config.hostname.clone()),
            user_agent: Some(config.user_agent.clone()),
            feature_negotiation: Some(true),
            heartbeat_interval: Some(
                config.heartbeat_interval.filter(|_| has_heartbeats).map_or(-1, to_millis),
            ),
            msg_timeout: config.msg_timeout.map(to_millis),
            output_buffer_size: config.output_buffer_size,
            output_buffer_timeout: config.output_buffer_timeout.map(to_millis),
            sample_rate: Some(config.sample_rate),
            tls_v1: Some(config.tls_v1),
            snappy: Some(config.snappy),
            deflate: Some(config.deflate),
            deflate_level: Some(config.deflate_level),
            topology_region: config.topology_region.clone(),
            topology_zone: config.topology_zone.clone(),
        }
    }
}

/// Fails unless `text` is a valid topic or channel name, which prevents command injection.
pub fn check_name(text: &str) -> anyhow::Result<()> {
    ensure!(name::is_valid(text), "{text:?} is not a valid name for a topic or channel");
    Ok(())
}

async fn send_command(stream: &mut Stream, command: &[u8]) -> anyhow::Result<Vec<u8>> {
    stream.write_all(command).await?;
    stream.flush().await?;
    read_response(stream).await
}
