//! Sends the statistics of `/stats` to statsd, with Go nsqd's metric names.

use std::collections::HashMap;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use nsq_protocol::name;
use tokio::net::UdpSocket;
use tokio::time::{MissedTickBehavior, interval, sleep};

use crate::config::is_statsd_delimiter;
use crate::stats::{LatencySummary, MemorySnapshot, StatsCollector, TopicSnapshot};
use crate::{Broker, Host};

/// Packets are sent in bursts that fit in the server's socket buffer.
const BURST_PACKET_COUNT: usize = 16;
const BURST_INTERVAL: Duration = Duration::from_millis(5);

/// Sends a report to `address` every `--statsd-interval`.
pub async fn run_report_loop(host: Arc<Host>, address: String) {
    let broker = host.local();
    let options = &broker.options().stats;
    let mut ticks = interval(options.statsd_interval);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    ticks.tick().await;
    let (prefix, mut totals) = (format_prefix(broker), HashMap::new());
    let is_included = |name: &str| !(options.statsd_exclude_ephemeral && name::is_ephemeral(name));
    loop {
        ticks.tick().await;
        let guard = host.lock_bulk_queries().await;
        let topics =
            host.run_bulk_query(guard, |host| StatsCollector::default().collect_topics(host));
        let Ok(topics) = topics.await else { return };
        let mut encoder = ReportEncoder {
            prefix: &prefix,
            max_packet_bytes: options.statsd_udp_packet_size as usize,
            packets: Vec::new(),
            previous_totals: std::mem::take(&mut totals),
            totals: &mut totals,
        };
        for mut topic in topics {
            if is_included(&topic.topic_name) {
                topic.channels.retain(|channel| is_included(&channel.channel_name));
                encoder.add_topic(&topic);
            }
        }
        if options.statsd_mem_stats {
            encoder.add_memory();
        }
        if let Err(error) = send_packets(&address, &encoder.packets).await {
            tracing::warn!(%error, address, "cannot send to statsd");
        }
    }
}

/// Returns `--statsd-prefix` with `%s` expanded, and with a trailing dot unless it is empty.
pub fn format_prefix(broker: &Broker) -> String {
    let (host, (_, port)) = (broker.node().broadcast_address(), broker.options().broadcast_ports());
    let host = if host.contains(':') { format!("[{host}]") } else { host.to_owned() };
    let host = format!("{host}:{port}")
        .replace(|character| character == '.' || is_statsd_delimiter(character), "_");
    let prefix = broker.options().stats.statsd_prefix.replace("%s", &host);
    if prefix.is_empty() || prefix.ends_with('.') { prefix } else { prefix + "." }
}

async fn send_packets(address: &str, packets: &[String]) -> io::Result<()> {
    let server = nsq_net::resolve(address).await?.into_iter().min_by_key(SocketAddr::is_ipv6);
    let server = server.ok_or_else(|| io::Error::other("the host name resolves to no address"))?;
    let local_ip =
        if server.is_ipv6() { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind(SocketAddr::new(local_ip, 0)).await?;
    for burst in packets.chunks(BURST_PACKET_COUNT) {
        for packet in burst {
            socket.send_to(packet.as_bytes(), server).await?;
        }
        sleep(BURST_INTERVAL).await;
    }
    Ok(())
}

/// Encodes one report into packets.
struct ReportEncoder<'a> {
    prefix: &'a str,
    max_packet_bytes: usize,
    packets: Vec<String>,
    /// The counters' totals in the previous report. statsd expects the increase since then.
    previous_totals: HashMap<String, u64>,
    totals: &'a mut HashMap<String, u64>,
}

impl ReportEncoder<'_> {
    fn add_topic(&mut self, topic: &TopicSnapshot) {
        let scope = format!("topic.{}", topic.topic_name);
        self.add_counter(&scope, "message_count", topic.message_count);
        self.add_counter(&scope, "message_bytes", topic.message_bytes);
        self.add_gauge(&scope, "depth", topic.depth);
        self.add_gauge(&scope, "backend_depth", topic.backend_depth);
        self.add_latency(&scope, &topic.e2e_processing_latency);
        for channel in &topic.channels {
            let scope = format!("{scope}.channel.{}", channel.channel_name);
            self.add_counter(&scope, "message_count", channel.message_count);
            self.add_gauge(&scope, "depth", channel.depth);
            self.add_gauge(&scope, "backend_depth", channel.backend_depth);
            self.add_gauge(&scope, "in_flight_count", channel.in_flight_count);
            self.add_gauge(&scope, "deferred_count", channel.deferred_count);
            self.add_counter(&scope, "requeue_count", channel.requeue_count);
            self.add_counter(&scope, "timeout_count", channel.timeout_count);
            self.add_gauge(&scope, "clients", channel.client_count as u64);
            self.add_latency(&scope, &channel.e2e_processing_latency);
        }
    }

    fn add_latency(&mut self, scope: &str, latency: &LatencySummary) {
        for percentile in latency.percentiles.iter().flatten() {
            let name = format!("e2e_processing_latency_{:.0}", percentile.quantile * 100.0);
            self.add_gauge(scope, &name, percentile.value);
        }
    }

    fn add_memory(&mut self) {
        for (name, value) in MemorySnapshot::measure().0 {
            match name {
                "gc_total_runs" => self.add_counter("mem", "gc_runs", value),
                _ => self.add_gauge("mem", name, value),
            }
        }
    }

    fn add_counter(&mut self, scope: &str, name: &str, total: u64) {
        let key = format!("{scope}.{name}");
        // A total that decreased belongs to a recreated topic or channel, so all of it is new.
        let increase = total.checked_sub(self.previous_totals.get(&key).copied().unwrap_or(0));
        self.add_line(format!("{}{key}:{}|c\n", self.prefix, increase.unwrap_or(total)));
        self.totals.insert(key, total);
    }

    fn add_gauge(&mut self, scope: &str, name: &str, value: u64) {
        self.add_line(format!("{}{scope}.{name}:{value}|g\n", self.prefix));
    }

    fn add_line(&mut self, line: String) {
        match self.packets.last_mut() {
            Some(packet) if packet.len() + line.len() <= self.max_packet_bytes => *packet += &line,
            _ => self.packets.push(line),
        }
    }
}
