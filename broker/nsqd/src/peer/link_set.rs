//! Keeps a link open to each member of a changing set of targets.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::io;
use std::time::Duration;

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::Broker;

/// The usual shortest delay between two attempts to open a link, and between two DNS lookups.
pub const REDIAL_DELAY: Duration = Duration::from_millis(200);

/// Replaces [`REDIAL_DELAY`] once another link has opened or closed, as when a shard moves.
const MIN_REDIAL_DELAY: Duration = Duration::from_millis(40);

/// Runs `run_link` in a task for each target that `list_targets` returns, and repeats it after an
/// error while the target is listed. A link outlives its listing. Dropping the future ends all.
pub async fn maintain_links<Target, State, F>(
    broker: &Broker,
    mut changes: watch::Receiver<State>,
    list_targets: impl Fn() -> BTreeSet<Target>,
    run_link: impl Fn(Target) -> F,
) -> !
where
    Target: Copy + Ord + Display + Send + 'static,
    F: Future<Output = io::Result<()>> + Send + 'static,
{
    let (mut tasks, mut delays) = (JoinSet::new(), FuturesUnordered::new());
    let (mut active_targets, mut warnings) = (BTreeSet::new(), BTreeMap::<_, WarningFilter>::new());
    loop {
        let targets =
            if broker.lifecycle().is_closing() { BTreeSet::new() } else { list_targets() };
        warnings.retain(|target, _| targets.contains(target));
        for &target in targets.iter().filter(|target| active_targets.insert(**target)) {
            tasks.spawn(run_link(target).map(move |result| (target, result)));
        }
        tokio::select! {
            biased;
            Ok(()) = changes.changed() => {}
            Some(Ok((target, result))) = tasks.join_next() => {
                match result {
                    Err(error) if targets.contains(&target) => {
                        let message = format!("no link to {target}: {error}");
                        warnings.entry(target).or_default().log_if_changed(message);
                        delays.push(wait_before_redial(broker).map(move |()| target));
                    }
                    _ => _ = active_targets.remove(&target),
                }
            }
            Some(target) = delays.next() => {
                active_targets.remove(&target);
            }
        }
    }
}

async fn wait_before_redial(broker: &Broker) {
    let (mut links, jitter) = (broker.peers().watch_hub_links(), 1.0 + fastrand::f32());
    sleep(MIN_REDIAL_DELAY.mul_f32(jitter)).await;
    _ = timeout((REDIAL_DELAY - MIN_REDIAL_DELAY).mul_f32(jitter), links.changed()).await;
}

/// Suppresses consecutive identical warnings of a retry loop.
#[derive(Default)]
pub struct WarningFilter {
    last_message: String,
}

impl WarningFilter {
    /// Logs `message` as a warning, unless it equals the previous one.
    pub fn log_if_changed(&mut self, message: String) {
        if self.last_message != message {
            tracing::warn!("{message}");
            self.last_message = message;
        }
    }
}
