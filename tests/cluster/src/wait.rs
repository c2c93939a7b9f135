//! Polling helpers.

use std::thread::sleep;
use std::time::{Duration, Instant};

/// The maximum duration of a wait. Only failing tests reach it, so it allows for a loaded machine.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(150);

/// Polls until `probe` succeeds and returns its value. On timeout, panics with its last error.
#[track_caller]
pub fn wait_for<T>(mut probe: impl FnMut() -> Result<T, String>) -> T {
    let start = Instant::now();
    loop {
        let probe_start = Instant::now();
        match probe() {
            Ok(value) => return value,
            Err(error) => {
                assert!(start.elapsed() < WAIT_TIMEOUT, "timed out after {WAIT_TIMEOUT:?}: {error}")
            }
        }
        sleep_between_probes(probe_start);
    }
}

/// Polls until `condition` is true. On timeout, panics with `description`.
#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    wait_for(|| condition().then_some(()).ok_or_else(|| description.to_owned()));
}

/// Asserts that `condition` stays true for `seconds`.
#[track_caller]
pub fn assert_holds_for(seconds: u64, description: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while start.elapsed().as_secs() < seconds {
        let probe_start = Instant::now();
        assert!(
            condition(),
            "the condition became false after {:.1?}: {description}",
            start.elapsed()
        );
        sleep_between_probes(probe_start);
    }
}

/// Sleeps in proportion to the probe's duration, so that slow probes such as kubectl run less
/// often.
fn sleep_between_probes(probe_start: Instant) {
    sleep((probe_start.elapsed() * 8).clamp(Duration::from_millis(50), Duration::from_secs(1)));
}
