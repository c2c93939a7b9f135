//! Detects clients that make no progress while the broker is under memory pressure.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use nsq_memory::{MemoryBudget, MemoryLimitExceeded, MemoryPressure};
use tokio::time::{Instant, Sleep, sleep};

/// The timeout is counted in ticks, so that a pause of the broker itself counts as only one.
const TICK_INTERVAL: Duration = Duration::from_millis(500);

/// The first tick may occur immediately, so the timeout is at least two seconds.
const MAX_TICK_COUNT: u8 = 5;

/// A timeout that runs only while memory pressure is `Moderate` or higher.
pub struct StallTimeout {
    timer: Option<Pin<Box<Sleep>>>,
    tick_count: u8,
    memory: Arc<MemoryBudget>,
}

impl StallTimeout {
    /// Creates a timeout that starts when it is first polled.
    pub fn new(memory: Arc<MemoryBudget>) -> Self {
        Self { timer: None, tick_count: 0, memory }
    }

    /// Restarts the timeout, after the client has made progress.
    pub fn restart(&mut self) {
        self.tick_count = 0;
    }

    /// Returns the error to close the connection with, once the timeout has expired.
    pub fn poll_expired(&mut self, cx: &mut Context) -> Poll<MemoryLimitExceeded> {
        let timer = self.timer.get_or_insert_with(|| Box::pin(sleep(TICK_INTERVAL)));
        while self.tick_count < MAX_TICK_COUNT {
            ready!(timer.as_mut().poll(cx));
            timer.as_mut().reset(Instant::now() + TICK_INTERVAL);
            self.tick_count = if self.memory.has_reached(MemoryPressure::Moderate) {
                self.tick_count + 1
            } else {
                0
            };
        }
        Poll::Ready(self.memory.create_error())
    }
}
