//! The sequence of a graceful shutdown.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::Broker;
use crate::services::{NodeRole, Phase, TerminationLog, UnsentMessages};

/// How long consumers can finish the messages in flight that this broker owns. A sidecar may have
/// only two seconds between SIGTERM and SIGKILL.
const FIN_TIMEOUT: Duration = Duration::from_millis(600);

/// How long a topic's messages wait for its home hub, before they go to a fallback hub.
const HOME_HUB_TIMEOUT: Duration = Duration::from_millis(900);

/// When a sidecar may first turn to an unreplicated store. By then the messages that were in flight,
/// and those for a fallback hub, have had their attempt.
const UNREPLICATED_STORE_DELAY: Duration = Duration::from_millis(1200);

/// No shard is taken to commit if none has acknowledged a message for this long.
const STALL_TIMEOUT: Duration = Duration::from_millis(600);

/// How long a broker in a hub waits for the acknowledgement of its last handoffs, which would
/// otherwise be repeated when its topics are next opened.
const HANDOFF_ACK_TIMEOUT: Duration = Duration::from_millis(250);

/// When to warn of unsent messages, in case SIGKILL comes before `--drain-timeout`.
const WARNING_DELAY: Duration = Duration::from_millis(1500);

/// How long links can take to send their last frames and close.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(300);

/// Short in relation to the timeouts above.
const POLL_INTERVAL: Duration = Duration::from_millis(5);

impl Broker {
    /// How long a broker in a hub waits for FINs while it accepts writes. Both a shard's wait and the
    /// local broker's fit in a pod's default grace period of 30 s.
    pub(crate) const MAX_QUIESCE_TIMEOUT: Duration = Duration::from_secs(10);

    /// Stops accepting and delivering messages, and flushes every topic. A sidecar first hands off
    /// its messages, and fails if any remain at `--drain-timeout`. On a shard it returns once every
    /// write is committed, which has no timeout.
    pub(crate) async fn shut_down(&self) -> Result<(), UnsentMessages> {
        let start_time = Instant::now();
        if self.node.is_hub() {
            self.quiesce(start_time).await;
        }
        self.enter_phase(Phase::Draining);
        let result = if self.node.is_in_client_pod() {
            self.drain_sidecar(start_time).await
        } else {
            self.drain_to_volume(start_time).await;
            Ok(())
        };

        self.topics.flush_all().await;
        if self.node.is_clustered()
            && let Err(error) = self.catalog.save().await
        {
            tracing::error!(%error, "cannot save the catalog");
        }
        if let Some(leadership) = &self.leadership {
            // For the last checkpoints. After an error, the next leader repeats some messages.
            _ = leadership.gate.request_commit().await;
        }
        // Only now, so that the links send the acknowledgements that waited for the flush.
        self.lifecycle.advance_to(Phase::Closing);
        _ = timeout(CLOSE_TIMEOUT, self.lifecycle.wait_for_links_to_close()).await;
        result
    }

    /// Closes the topics and links at once, without writing, and ends the broker's tasks.
    pub(crate) fn close(&self) {
        // The links end first, or they would report the closed topics as rejections.
        self.lifecycle.close();
        self.catalog.close();
    }

    fn enter_phase(&self, phase: Phase) {
        self.lifecycle.advance_to(phase);
        self.catalog.update_routing();
    }

    /// Stops delivering, and waits for the FINs that a shard can still commit.
    async fn quiesce(&self, start_time: Instant) {
        self.enter_phase(Phase::Quiescing);
        let timeout = Self::MAX_QUIESCE_TIMEOUT.min(self.options().cluster.drain_timeout);
        let is_pending = || match &self.leadership {
            Some(leadership) => {
                leadership.gate.has_quorum() && self.topics.has_messages_in_flight()
            }
            None => self.topics.has_hub_deliveries(),
        };
        poll_while(start_time + timeout, is_pending).await;
    }

    /// Ends the deliveries and handoffs of a broker whose remaining messages stay on its volume.
    async fn drain_to_volume(&self, start_time: Instant) {
        let handoff_start_time = Instant::now();
        poll_while(start_time + FIN_TIMEOUT, || self.topics.has_messages_in_flight()).await;
        self.topics.cancel_consumers();
        // A shard's deadline is earlier, because publishers wait for its next leader.
        let handoff_timeout = match self.node.role() {
            NodeRole::Unclustered => return,
            NodeRole::Sidecar => FIN_TIMEOUT + STALL_TIMEOUT,
            NodeRole::Hub { .. } if self.catalog.is_decommissioning() => FIN_TIMEOUT,
            NodeRole::Hub { .. } => Duration::ZERO,
        };
        let can_hand_off =
            || self.find_unsent_messages().is_some_and(|unsent| unsent.is_hub_connected);
        poll_while(handoff_start_time + handoff_timeout, can_hand_off).await;
        self.catalog.stop_handoffs();
        let deadline = Instant::now() + HANDOFF_ACK_TIMEOUT;
        poll_while(deadline, || self.topics.has_unacked_handoffs()).await;
    }

    /// Hands off all of a sidecar's messages, and then forwards the outcomes of those in flight.
    async fn drain_sidecar(&self, start_time: Instant) -> Result<(), UnsentMessages> {
        let mut termination_log = TerminationLog::open(&self.options().cluster.termination_log);
        while start_time.elapsed() < FIN_TIMEOUT && self.topics.has_messages_in_flight() {
            termination_log.record(self.find_unsent_messages());
            sleep(POLL_INTERVAL).await;
        }
        let result = self.wait_for_handoffs(start_time, &mut termination_log).await;
        // These messages are safe, so a SIGKILL during this wait would only repeat them.
        let deadline = start_time + self.options().cluster.drain_timeout;
        poll_while(deadline, || self.topics.has_hub_deliveries()).await;
        self.topics.cancel_consumers();
        result
    }

    /// Waits until hubs have acknowledged every message.
    async fn wait_for_handoffs(
        &self,
        start_time: Instant,
        termination_log: &mut TerminationLog,
    ) -> Result<(), UnsentMessages> {
        let (mut has_warned, mut lowest_count, mut progress_time) = (false, None, start_time);
        while let Some(unsent) = self.find_unsent_messages() {
            // No hub has accepted them as in flight, or they have been taken back from one.
            self.topics.requeue_local_deliveries();
            termination_log.record(Some(unsent));
            let elapsed = start_time.elapsed();
            if elapsed >= self.options().cluster.drain_timeout {
                return Err(unsent);
            }
            if elapsed >= WARNING_DELAY && !std::mem::replace(&mut has_warned, true) {
                tracing::warn!(
                    messages = unsent.message_count,
                    "no hub has acknowledged these messages yet; they are lost if the pod is killed"
                );
            }
            if elapsed >= HOME_HUB_TIMEOUT {
                self.catalog.set_fallback_hubs(self.peers.find_fallback_hubs());
            }
            if *lowest_count.get_or_insert(unsent.message_count) > unsent.message_count {
                (lowest_count, progress_time) = (Some(unsent.message_count), Instant::now());
            }
            if elapsed >= UNREPLICATED_STORE_DELAY && progress_time.elapsed() >= STALL_TIMEOUT {
                self.peers.request_unreplicated_store();
            }
            sleep(POLL_INTERVAL).await;
        }
        termination_log.record(None);
        tracing::info!("every message is finished or handed off to a hub");
        Ok(())
    }

    fn find_unsent_messages(&self) -> Option<UnsentMessages> {
        let message_count = self.topics.count_unfinished();
        let is_hub_connected = self.peers.find_fallback_hubs().is_some();
        (message_count > 0).then_some(UnsentMessages { message_count, is_hub_connected })
    }
}

/// Waits until `is_pending` returns false, or until `deadline`.
async fn poll_while(deadline: Instant, is_pending: impl Fn() -> bool) {
    while Instant::now() < deadline && is_pending() {
        sleep(POLL_INTERVAL).await;
    }
}
