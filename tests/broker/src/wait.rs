//! Polling with a timeout.

use std::thread::sleep;
use std::time::{Duration, Instant};

/// The timeout of every wait. Only a failing test waits this long, so it is generous enough for a
/// loaded machine.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(30);

/// Calls `poll` until it returns a value. Panics with `description` after [`WAIT_TIMEOUT`].
#[track_caller]
pub fn wait_for<T>(description: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(
            start.elapsed() < WAIT_TIMEOUT,
            "timed out after {WAIT_TIMEOUT:?} waiting for {description}"
        );
        sleep((start.elapsed() / 4).clamp(Duration::from_millis(1), Duration::from_millis(50)));
    }
}

/// Like [`wait_for`], but waits until `condition` returns true.
#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    wait_for(description, || condition().then_some(()));
}
