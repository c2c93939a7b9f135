//! The TCP connection to one nsqlookupd, over which topics and channels are registered.

use std::collections::BTreeSet;
use std::net::Ipv6Addr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use nsq_catalog::{Catalog, CatalogKey};
use nsq_protocol::{Bodies, NSQ_VERSION};
use serde::Deserialize;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::time::{Instant, interval, sleep, timeout};

use crate::Broker;
use crate::services::LookupdState;

/// nsqlookupd stops listing a broker after five minutes without a command.
const PING_INTERVAL: Duration = Duration::from_secs(15);
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(5);
const RECONNECT_DELAY: Duration = Duration::from_millis(500);

/// The number of commands per write, small enough that their responses fit in the socket buffers.
const MAX_BATCH_COMMANDS: usize = 256;
const MAX_RESPONSE_BYTES: u32 = 64 << 10;

/// Keeps the broker registered with the nsqlookupd at `address`, and reconnects after errors.
pub async fn run_connection_loop(broker: Arc<Broker>, address: String) {
    let mut last_error_message = String::new();
    loop {
        let Err(error) = run_connection(&broker, &address, &mut last_error_message).await;
        broker.lookupds().record_state(&address, LookupdState::Failed);
        let error_message = format!("{error:#}");
        if error_message != last_error_message {
            tracing::warn!("LOOKUPD {address}: {error_message}; retrying");
            last_error_message = error_message;
        }
        sleep(RECONNECT_DELAY.mul_f32(1.0 + fastrand::f32())).await;
    }
}

/// Connects, and sends catalog changes and pings until the connection fails.
async fn run_connection(
    broker: &Broker,
    address: &str,
    last_error_message: &mut String,
) -> anyhow::Result<!> {
    let mut connection =
        LookupdConnection(BufReader::new(broker.lookupds().connect(address).await?));
    let http_address = connection.identify(broker).await?;
    broker.lookupds().record_state(address, LookupdState::Identified { http_address });
    tracing::info!("LOOKUPD {address}: connected");
    last_error_message.clear();

    let (mut changes, mut pings) = (broker.watch_changes(), interval(PING_INTERVAL));
    let (mut registered, mut sequence) = (BTreeSet::new(), None);
    loop {
        let current_sequence = Some(broker.catalog().read(Catalog::sequence));
        if std::mem::replace(&mut sequence, current_sequence) != current_sequence {
            let start_time = Instant::now();
            let keys = collect_keys(broker);
            let listing_duration = start_time.elapsed();
            // Reverse order unregisters channels before their topic.
            let removed = Vec::from_iter(registered.difference(&keys)).into_iter().rev();
            let removed = removed.map(|key| format_command("UNREGISTER", key));
            let added = keys.difference(&registered).map(|key| format_command("REGISTER", key));
            connection.send_commands(&Vec::from_iter(removed.chain(added))).await?;
            registered = keys;
            // Batch further changes, so that listing many channels uses at most a tenth of the
            // time.
            sleep(10 * listing_duration).await;
        }
        tokio::select! {
            changed = changes.changed() => changed?,
            _ = pings.tick() => connection.send_commands(&["PING\n".to_owned()]).await?,
            // nsqlookupd sends only responses, so readability means that the connection has ended.
            _ = connection.0.fill_buf() => bail!("the connection was closed"),
        }
    }
}

/// Returns the keys of all local topics and their channels.
fn collect_keys(broker: &Broker) -> BTreeSet<CatalogKey> {
    let names = broker.catalog().list_topic_names();
    broker.catalog().read(|catalog| {
        let mut keys = BTreeSet::new();
        for topic in &names {
            let channels = catalog.iter_channels(topic).map(|(name, _)| Some(name));
            keys.extend(channels.chain([None]).map(|channel| CatalogKey::new(topic, channel)));
        }
        keys
    })
}

fn format_command(verb: &str, key: &CatalogKey) -> String {
    match &key.channel {
        Some(channel) => format!("{verb} {} {channel}\n", key.topic),
        None => format!("{verb} {}\n", key.topic),
    }
}

/// A client of nsqlookupd's TCP protocol.
struct LookupdConnection(BufReader<nsq_client::Stream>);

impl LookupdConnection {
    /// Sends IDENTIFY, and returns the address of the server's HTTP API.
    async fn identify(&mut self, broker: &Broker) -> anyhow::Result<String> {
        #[derive(Deserialize)]
        struct IdentifyResponse {
            broadcast_address: String,
            http_port: u16,
        }

        let (tcp_port, http_port) = broker.options().broadcast_ports();
        ensure!(
            tcp_port > 0 && http_port > 0,
            "without both ports, registering needs --broadcast-tcp-port and --broadcast-http-port"
        );
        let identity = serde_json::json!({
            "version": NSQ_VERSION,
            "hostname": broker.node().hostname(),
            "broadcast_address": broker.node().broadcast_address(),
            "tcp_port": tcp_port,
            "http_port": http_port,
            "topology_region": broker.options().integration.topology_region,
            "topology_zone": broker.options().integration.topology_zone,
        });
        let mut command = b"  V1IDENTIFY\n".to_vec();
        Bodies::push(&mut command, identity.to_string().as_bytes());
        self.0.write_all(&command).await?;
        let response = self.read_response().await?;
        let IdentifyResponse { broadcast_address: host, http_port } =
            serde_json::from_str(&response).with_context(|| {
                format!("not an nsqlookupd TCP port: IDENTIFY returned {response:?}")
            })?;
        Ok(match host.parse::<Ipv6Addr>() {
            Ok(_) => format!("[{host}]:{http_port}"),
            Err(_) => format!("{host}:{http_port}"),
        })
    }

    /// Sends `lines`, and checks that each response is `OK`.
    async fn send_commands(&mut self, lines: &[String]) -> anyhow::Result<()> {
        for batch in lines.chunks(MAX_BATCH_COMMANDS) {
            let sent = timeout(RESPONSE_TIMEOUT, self.0.write_all(batch.concat().as_bytes())).await;
            sent.context("timed out writing commands")??;
            for line in batch {
                let response = self.read_response().await?;
                ensure!(response == "OK", "command {line:?} failed with {response:?}");
            }
        }
        Ok(())
    }

    /// Reads one length-prefixed response.
    async fn read_response(&mut self) -> anyhow::Result<String> {
        let read = async {
            let len = self.0.read_u32().await?;
            ensure!(
                len <= MAX_RESPONSE_BYTES,
                "not an nsqlookupd TCP port: response length {len} exceeds {MAX_RESPONSE_BYTES} bytes"
            );
            let mut response = vec![0; len as usize];
            self.0.read_exact(&mut response).await?;
            Ok(String::from_utf8_lossy(&response).into_owned())
        };
        timeout(RESPONSE_TIMEOUT, read).await.context("timed out waiting for a response")?
    }
}
