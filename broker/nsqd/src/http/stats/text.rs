//! The text format of `/stats`. Scripts parse it, so the columns match Go nsqd's.

use std::fmt::{self, Display, Formatter};

use super::StatsResponse;
use crate::config::VERSION;
use crate::stats::{ChannelSnapshot, ClientSnapshot, LatencySummary, TopicSnapshot};

/// Formats a response as text.
pub struct TextFormatter<'a> {
    pub stats: &'a StatsResponse<'a>,
    /// Seconds since the Unix epoch.
    pub now: u64,
}

impl Display for TextFormatter<'_> {
    fn fmt(&self, formatter: &mut Formatter) -> fmt::Result {
        let stats = self.stats;
        writeln!(formatter, "nsqd {}", *VERSION)?;
        let started = std::time::UNIX_EPOCH + std::time::Duration::from_secs(stats.start_time);
        writeln!(formatter, "start_time {}", humantime::format_rfc3339_seconds(started))?;
        writeln!(formatter, "uptime {}", self.format_elapsed(stats.start_time))?;
        writeln!(formatter, "\nHealth: {}", stats.health)?;
        if let Some(memory) = &stats.memory {
            writeln!(formatter, "\nMemory:")?;
            memory
                .0
                .iter()
                .try_for_each(|(name, value)| writeln!(formatter, "   {name:<25}\t{value}"))?;
        }

        let topics = stats.topics.as_deref().unwrap_or_default();
        formatter.write_str(if topics.is_empty() { "\nTopics: None\n" } else { "\nTopics:" })?;
        topics.iter().try_for_each(|topic| self.write_topic(formatter, topic))?;

        let Some(producers) = &stats.producers else {
            return formatter.write_str("\nProducers: None\n");
        };
        formatter.write_str("\nProducers:\n")?;
        producers.iter().try_for_each(|producer| self.write_client(formatter, "   ", producer))
    }
}

impl Display for LatencySummary {
    fn fmt(&self, formatter: &mut Formatter) -> fmt::Result {
        let format_latency = |nanos: f64| {
            let units = [(1e9, "s"), (1e6, "ms"), (1e3, "us")];
            let (size, unit) =
                units.into_iter().find(|(size, _)| nanos > *size).unwrap_or((1.0, "ns"));
            format!("{:.1}{unit}", nanos / size)
        };
        let times =
            self.percentiles.iter().flatten().map(|entry| format_latency(entry.value as f64));
        formatter.write_str(&Vec::from_iter(times).join(", "))
    }
}

impl TextFormatter<'_> {
    fn write_topic(&self, formatter: &mut Formatter, topic: &TopicSnapshot) -> fmt::Result {
        let TopicSnapshot { topic_name, depth, backend_depth, message_count, .. } = topic;
        let pause_marker = if topic.paused { "*P" } else { "  " };
        writeln!(
            formatter,
            "\n{pause_marker} [{topic_name:<15}] depth: {depth:<5} be-depth: {backend_depth:<5} msgs: {message_count:<8} e2e%: {}",
            topic.e2e_processing_latency
        )?;
        topic.channels.iter().try_for_each(|channel| self.write_channel(formatter, channel))
    }

    fn write_channel(&self, formatter: &mut Formatter, channel: &ChannelSnapshot) -> fmt::Result {
        let ChannelSnapshot {
            channel_name,
            depth,
            backend_depth,
            in_flight_count,
            deferred_count,
            ..
        } = channel;
        let ChannelSnapshot { requeue_count, timeout_count, message_count, .. } = channel;
        let pause_marker = if channel.paused { "*P" } else { "  " };
        writeln!(
            formatter,
            "   {pause_marker} [{channel_name:<25}] depth: {depth:<5} be-depth: {backend_depth:<5} \
             inflt: {in_flight_count:<4} def: {deferred_count:<4} re-q: {requeue_count:<5} \
             timeout: {timeout_count:<5} msgs: {message_count:<8} e2e%: {}",
            channel.e2e_processing_latency
        )?;
        channel
            .clients
            .iter()
            .flatten()
            .try_for_each(|client| self.write_client(formatter, "        ", client))
    }

    fn write_client(
        &self,
        formatter: &mut Formatter,
        indent: &str,
        client: &ClientSnapshot,
    ) -> fmt::Result {
        // Replace control characters, so that a client cannot inject lines or terminal escape
        // sequences.
        let name =
            format!("{}:{} {}", client.hostname, client.remote_address.port(), client.user_agent);
        write!(formatter, "{indent}[V2 {:<21}] ", name.replace(char::is_control, "\u{fffd}"))?;
        if client.pub_counts.is_empty() {
            let ClientSnapshot { state, in_flight_count, ready_count, finish_count, .. } = client;
            write!(
                formatter,
                "state: {state} inflt: {in_flight_count:<4} rdy: {ready_count:<4} fin: {finish_count:<8} "
            )?;
            write!(
                formatter,
                "re-q: {:<8} msgs: {:<8}",
                client.requeue_count, client.message_count
            )?;
        } else {
            let total: u64 = client.pub_counts.iter().map(|published| published.count).sum();
            let topics: Vec<_> = client
                .pub_counts
                .iter()
                .map(|entry| format!("{}={}", entry.topic, entry.count))
                .collect();
            write!(formatter, "msgs: {total:<8} topics: {}", topics.join(","))?;
        }
        writeln!(formatter, " connected: {}", self.format_elapsed(client.connect_ts))
    }

    /// Formats the time since `time` like a Go duration.
    fn format_elapsed(&self, time: u64) -> String {
        let seconds = self.now.saturating_sub(time);
        match (seconds / 3600, seconds / 60 % 60, seconds % 60) {
            (0, 0, seconds) => format!("{seconds}s"),
            (0, minutes, seconds) => format!("{minutes}m{seconds}s"),
            (hours, minutes, seconds) => format!("{hours}h{minutes}m{seconds}s"),
        }
    }
}
