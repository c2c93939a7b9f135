//! Long-polls the `/overview` API of one cluster's discovery.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use nsq_client::{HttpClient, TcpDialer};
use nsq_discovery::overview::{
    Convergence, DIGEST_PARAM, LONG_POLL_TIMEOUT, OVERVIEW_PATH, Overview, STATS_PARAM, Stats,
};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::decisions::observed_state::{DiscoveryReport, DiscoveryStatus};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_DELAY: Duration = Duration::from_millis(500);
/// Shorter outages are not reported, since polls fail briefly whenever a pod starts or stops.
const UNREACHABLE_THRESHOLD: Duration = Duration::from_secs(10);
/// A healthy cluster applies a revision in much less time.
const REVISION_TIMEOUT: Duration = Duration::from_secs(1);
/// An overview has up to 200 bytes for each topic and channel.
const MAX_RESPONSE_BYTES: usize = 128 << 20;

/// The minimum time between statistics updates, each of which may rewrite every status.
const MIN_STATS_INTERVAL: Duration = Duration::from_secs(10);
/// Lengthens that interval to at most ten status writes per second.
const STATS_INTERVAL_PER_CHANGE: Duration = Duration::from_millis(100);
/// Bounds the cost of reading the statistics, whether they change or not.
const STATS_INTERVAL_PER_TOPIC: Duration = Duration::from_millis(1);

/// A background task that polls discovery. Dropping it stops the task.
pub struct DiscoveryWatcher {
    address: SocketAddr,
    report: watch::Receiver<DiscoveryReport>,
    _task: AbortOnDropHandle<()>,
}

impl DiscoveryWatcher {
    /// Starts polling `address`. `on_change` is called after each change of the report.
    pub fn start(address: SocketAddr, on_change: impl Fn() + Send + 'static) -> Self {
        let (sender, report) = watch::channel(DiscoveryReport::default());
        let task = tokio::spawn(run_poll_loop(address, move |report| {
            sender.send_replace(report);
            on_change();
        }));
        Self { address, report, _task: AbortOnDropHandle::new(task) }
    }

    /// The address that is polled.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Returns a copy of the latest report.
    pub fn get_report(&self) -> DiscoveryReport {
        self.report.borrow().clone()
    }

    /// Waits briefly for the brokers to apply `revision`, unless they are already lagging. Most
    /// resources then become Ready in one status write instead of two.
    pub fn wait_for_revision(&self, revision: u64) -> impl Future<Output = ()> + use<> {
        let mut report = self.report.clone();
        async move {
            let is_converged = |convergence: &Convergence| {
                convergence.applied_revision == convergence.desired_revision
            };
            if report.borrow().convergence().is_some_and(is_converged) {
                let is_applied = |report: &DiscoveryReport| {
                    report
                        .convergence()
                        .is_none_or(|convergence| convergence.applied_revision >= revision)
                };
                timeout(REVISION_TIMEOUT, report.wait_for(is_applied)).await.ok();
            }
        }
    }
}

async fn run_poll_loop(address: SocketAddr, publish_report: impl Fn(DiscoveryReport)) {
    let request_timeout = LONG_POLL_TIMEOUT + 2 * CONNECT_TIMEOUT;
    let http = HttpClient::new(Arc::new(TcpDialer), CONNECT_TIMEOUT, request_timeout);
    let (http, address) = (http.with_max_response_bytes(MAX_RESPONSE_BYTES), address.to_string());
    let (mut report, mut next_stats_time) = (DiscoveryReport::default(), Instant::now());
    let (mut known_digest, mut failing_since) = (None, None);
    loop {
        // Whether they may be due when the response arrives.
        let includes_stats = Instant::now() + LONG_POLL_TIMEOUT >= next_stats_time;
        let mut target = format!("{OVERVIEW_PATH}?{STATS_PARAM}={includes_stats}");
        target.extend(known_digest.take().map(|digest| format!("&{DIGEST_PARAM}={digest}")));
        match http.get(&address, &target).await {
            Ok(Overview { digest, convergence, stats }) => {
                (known_digest, failing_since) = (Some(digest), None);
                let mut has_changed = report.convergence() != Some(&convergence);
                report.status = DiscoveryStatus::Reachable(convergence);
                if includes_stats && Instant::now() >= next_stats_time {
                    let previous = report.stats.as_deref();
                    next_stats_time = Instant::now() + compute_stats_interval(previous, &stats);
                    has_changed |= previous != Some(&stats);
                    report.stats = Some(Arc::new(stats));
                }
                if has_changed {
                    publish_report(report.clone());
                }
            }
            Err(error) => {
                let outage = failing_since.get_or_insert_with(Instant::now).elapsed();
                if outage > UNREACHABLE_THRESHOLD
                    && !matches!(report.status, DiscoveryStatus::Unreachable { .. })
                {
                    report.status =
                        DiscoveryStatus::Unreachable { cause: error.root_cause().to_string() };
                    publish_report(report.clone());
                }
                sleep(RETRY_DELAY).await;
            }
        }
    }
}

/// Returns how long to keep `stats`, which follow `previous`. Resources that are unused or new do not
/// delay the statistics of the others, since they cause no repeated status writes.
fn compute_stats_interval(previous: Option<&Stats>, stats: &Stats) -> Duration {
    let read_interval = STATS_INTERVAL_PER_TOPIC * stats.topics.len() as u32;
    if previous == Some(stats) {
        return read_interval;
    }
    let change_counts = stats.topics.iter().filter_map(|(name, topic)| {
        let old_topic = previous?.topics.get(name)?;
        let changed_channels = (topic.channels.iter())
            .filter(|(name, new)| old_topic.channels.get(*name).is_some_and(|old| old != *new));
        Some(
            changed_channels.count() as u32 + u32::from(topic.stats.depth != old_topic.stats.depth),
        )
    });
    MIN_STATS_INTERVAL.max(read_interval).max(STATS_INTERVAL_PER_CHANGE * change_counts.sum())
}

#[cfg(test)]
mod tests {
    use nsq_discovery::overview::TopicOverview;

    use super::*;

    /// Creates the statistics of 5,000 topics, of which the first `busy_count` have a message.
    fn create_stats(busy_count: usize) -> Stats {
        let topics = (0..5000).map(|index| {
            let mut topic = TopicOverview::default();
            topic.stats.depth = (index < busy_count).into();
            (format!("t{index}"), topic)
        });
        Stats { topics: topics.collect(), ..Stats::default() }
    }

    #[test]
    fn stats_interval_grows_with_the_changes_and_not_with_unused_topics() {
        for (busy_count, expected_seconds) in [(0, 5), (1, 10), (600, 60)] {
            let interval =
                compute_stats_interval(Some(&create_stats(0)), &create_stats(busy_count));
            assert_eq!(interval.as_secs(), expected_seconds);
        }
    }
}
