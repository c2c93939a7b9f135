use std::sync::atomic::{AtomicBool, Ordering};

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

/// The phases of a broker, in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    /// The broker serves clients.
    #[default]
    Running,
    /// A broker in a hub stops delivering and waits for FINs. It still accepts writes.
    Quiescing,
    /// The broker rejects publishes, stops delivering, and hands off its messages.
    Draining,
    /// Links send their last frames and close.
    Closing,
}

/// The broker's current [`Phase`], which only advances.
#[derive(Debug, Default)]
pub struct Lifecycle {
    phase: watch::Sender<Phase>,
    /// Whether `phase` is past `Quiescing`. Every publish reads this, so it must not take a lock.
    is_shutting_down: AtomicBool,
    /// Cancelled when the broker is closed, which can happen while its process goes on.
    closed: CancellationToken,
}

/// Tells a link when to close. Shutdown waits for the link to drop it.
#[derive(Debug)]
pub struct CloseSignal(watch::Receiver<Phase>);

impl Lifecycle {
    /// Enters `phase`, unless the current phase is later.
    pub fn advance_to(&self, phase: Phase) {
        self.is_shutting_down.fetch_or(phase >= Phase::Draining, Ordering::Relaxed);
        self.phase.send_modify(|current| *current = phase.max(*current));
    }

    /// Whether the phase is `Draining` or `Closing`.
    #[inline]
    pub fn is_shutting_down(&self) -> bool {
        self.is_shutting_down.load(Ordering::Relaxed)
    }

    /// Whether the phase is past `Running`.
    pub fn has_stopped_delivery(&self) -> bool {
        *self.phase.borrow() > Phase::Running
    }

    /// Whether the phase is `Closing`.
    pub fn is_closing(&self) -> bool {
        *self.phase.borrow() == Phase::Closing
    }

    /// Enters `Closing`, and ends the broker's tasks without waiting for links.
    pub fn close(&self) {
        self.closed.cancel();
        self.advance_to(Phase::Closing);
    }

    /// Completes once [`Self::close`] has been called.
    pub async fn wait_until_closed(&self) {
        self.closed.cancelled().await;
    }

    /// Runs `task` until it ends or [`Self::close`] is called.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.closed.clone().run_until_cancelled_owned(task));
    }

    /// Registers a link, or a waiting publish, that must end before the process exits.
    pub fn register_link(&self) -> CloseSignal {
        CloseSignal(self.phase.subscribe())
    }

    /// Completes once every [`CloseSignal`] is dropped.
    pub async fn wait_for_links_to_close(&self) {
        self.phase.closed().await;
    }
}

impl CloseSignal {
    /// Completes once the phase is `Closing`. It is cancel safe.
    pub async fn wait_for_closing(&mut self) {
        // An error means that the broker is dropped, which closes the link too.
        _ = self.0.wait_for(|phase| *phase == Phase::Closing).await;
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn phase_never_moves_backward() {
        let lifecycle = Lifecycle::default();
        for (phase, expected) in [
            (Phase::Running, (false, false)),
            (Phase::Quiescing, (false, false)),
            (Phase::Draining, (true, false)),
            (Phase::Running, (true, false)),
            (Phase::Closing, (true, true)),
            (Phase::Draining, (true, true)),
        ] {
            lifecycle.advance_to(phase);
            assert_eq!((lifecycle.is_shutting_down(), lifecycle.is_closing()), expected);
        }
    }

    #[test]
    fn links_are_signalled_at_closing_and_awaited_until_dropped() {
        let lifecycle = Lifecycle::default();
        let mut signal = lifecycle.register_link();
        lifecycle.advance_to(Phase::Draining);
        assert!(signal.wait_for_closing().now_or_never().is_none());

        lifecycle.advance_to(Phase::Closing);
        assert!(signal.wait_for_closing().now_or_never().is_some());
        assert!(lifecycle.wait_for_links_to_close().now_or_never().is_none());

        drop(signal);
        assert!(lifecycle.wait_for_links_to_close().now_or_never().is_some());
    }
}
