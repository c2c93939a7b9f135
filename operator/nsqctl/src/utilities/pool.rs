//! Selects among destinations, and tracks their failures and latency.

use std::time::{Duration, Instant};

use crate::values;

/// How long a destination is skipped after its first failure. Doubles with each further failure.
const MIN_BACKOFF: Duration = Duration::from_secs(30);
const MAX_BACKOFF: Duration = Duration::from_secs(900);
/// In epsilon-greedy mode, the fraction of messages sent in rotation, to keep measuring every
/// destination.
const EPSILON: f64 = 0.1;
/// At full speed, a status line every few hundred messages would flood the log.
const MIN_STATUS_INTERVAL: Duration = Duration::from_secs(1);

/// A load-balancing strategy.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Mode {
    /// Rotate through the destinations
    RoundRobin,
    /// Rotate, but temporarily skip a destination that failed
    Hostpool,
    /// Like hostpool, but prefer the destination with the lowest latency
    EpsilonGreedy,
    /// Every destination gets every message
    #[value(alias = "multicast")]
    All,
}

/// The flags that configure a destination pool.
#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// How to choose among several destinations
    #[arg(long, default_value = "hostpool")]
    mode: Mode,
    /// Log a destination's statistics after this many messages, at most once a second; 0 disables
    /// it
    #[arg(long, value_name = "COUNT", default_value = "250", value_parser = values::parse_count::<usize>)]
    status_every: usize,
}

/// The destinations of a utility, identified by index.
pub struct DestinationPool {
    mode: Mode,
    status_every: usize,
    destinations: Vec<Destination>,
    last_index: usize,
}

#[derive(Default)]
struct Destination {
    name: String,
    backoff: Duration,
    backoff_deadline: Option<Instant>,
    /// An exponential moving average.
    latency: Duration,
    unreported_count: usize,
    last_report_time: Option<Instant>,
}

impl DestinationPool {
    /// Creates a pool with one destination for each of `names`, which must not be empty.
    pub fn new(args: &Args, names: impl IntoIterator<Item = String>) -> Self {
        let destination = |name| Destination { name, ..Destination::default() };
        let destinations = names.into_iter().map(destination).collect();
        Self { mode: args.mode, status_every: args.status_every, destinations, last_index: 0 }
    }

    /// Selects the destinations of the next message: all of them in mode `all`, otherwise one.
    pub fn select_destinations(&mut self, now: Instant) -> std::ops::Range<usize> {
        let count = self.destinations.len();
        let rotation = (1..=count).map(|step| (self.last_index + step) % count);
        let mut available = rotation.filter(|&index| {
            self.destinations[index].backoff_deadline.is_none_or(|end| end <= now)
        });
        let choice = match self.mode {
            Mode::All => return 0..count,
            Mode::RoundRobin => None,
            Mode::EpsilonGreedy if fastrand::f64() >= EPSILON => {
                available.min_by_key(|&index| self.destinations[index].latency)
            }
            Mode::Hostpool | Mode::EpsilonGreedy => available.next(),
        };
        self.last_index = choice.unwrap_or((self.last_index + 1) % count);
        self.last_index..self.last_index + 1
    }

    /// Selects the destination to retry a message on after those in `attempted` failed, preferring
    /// one that is not backing off. Returns `None` if the message must be requeued.
    pub fn select_fallback(&self, attempted: &[usize], now: Instant) -> Option<usize> {
        let count = self.destinations.len();
        let start = fastrand::usize(..count);
        (start..start + count)
            .map(|index| index % count)
            .filter(|index| self.mode != Mode::All && !attempted.contains(index))
            .min_by_key(|&index| {
                self.destinations[index].backoff_deadline.is_some_and(|end| now < end)
            })
    }

    /// Records that destination `index` accepted `message_count` messages, sent at `start_time`.
    pub fn record_success(&mut self, index: usize, message_count: usize, start_time: Instant) {
        let (destination, now) = (&mut self.destinations[index], Instant::now());
        (destination.backoff, destination.backoff_deadline) = (Duration::ZERO, None);
        destination.latency = if destination.latency.is_zero() {
            now - start_time
        } else {
            (destination.latency * 7 + (now - start_time)) / 8
        };
        destination.unreported_count += message_count;
        let is_due =
            destination.last_report_time.is_none_or(|last| now - last >= MIN_STATUS_INTERVAL);
        if is_due && (1..=destination.unreported_count).contains(&self.status_every) {
            tracing::info!(
                "{}: finished {} messages, average latency {:.1?}",
                destination.name,
                destination.unreported_count,
                destination.latency
            );
            (destination.unreported_count, destination.last_report_time) = (0, Some(now));
        }
    }

    /// Logs `cause`, and starts or extends the backoff of destination `index`.
    pub fn record_failure(&mut self, index: usize, cause: &anyhow::Error) {
        let (destination, now) = (&mut self.destinations[index], Instant::now());
        tracing::warn!("{cause:#}");
        if destination.backoff_deadline.is_none_or(|end| end <= now) {
            destination.backoff = (destination.backoff * 2).clamp(MIN_BACKOFF, MAX_BACKOFF);
            destination.backoff_deadline = Some(now + destination.backoff);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn select_three(mode: Mode, failed: &[usize], elapsed: Duration) -> Vec<usize> {
        let mut pool = DestinationPool::new(
            &Args { mode, status_every: 0 },
            ["a", "b", "c"].map(String::from),
        );
        failed.iter().for_each(|index| pool.record_failure(*index, &anyhow::anyhow!("down")));
        (0..3).flat_map(|_| pool.select_destinations(Instant::now() + elapsed)).collect()
    }

    #[test]
    fn failed_destinations_are_skipped_unless_all_failed() {
        assert_eq!(select_three(Mode::Hostpool, &[1], Duration::ZERO), [2, 0, 2]);
        assert_eq!(select_three(Mode::Hostpool, &[1], MIN_BACKOFF), [1, 2, 0]);
        assert_eq!(select_three(Mode::Hostpool, &[0, 1, 2], Duration::ZERO), [1, 2, 0]);
        assert_eq!(select_three(Mode::RoundRobin, &[1], Duration::ZERO), [1, 2, 0]);
        assert_eq!(select_three(Mode::EpsilonGreedy, &[0, 1], Duration::ZERO), [2, 2, 2]);
    }
}
