//! Limits concurrent dials. On a busy CPU, a thousand concurrent TLS handshakes can all time out
//! repeatedly.

use std::pin::pin;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::timeout;

const MAX_CONCURRENT_DIALS: usize = 16;
/// A slower dial releases its permit and continues, so unresponsive brokers do not block others.
const PERMIT_TIMEOUT: Duration = Duration::from_millis(200);

/// Two pools of dial permits: one for retries after a timeout, and one for all other dials.
pub struct DialLimiter {
    permits: Semaphore,
    /// For brokers whose last dial timed out. These permits are held until the dial completes, so
    /// some dials succeed under any CPU load.
    retry_permits: Semaphore,
}

impl Default for DialLimiter {
    fn default() -> Self {
        Self {
            permits: Semaphore::new(MAX_CONCURRENT_DIALS),
            retry_permits: Semaphore::new(MAX_CONCURRENT_DIALS),
        }
    }
}

impl DialLimiter {
    /// Runs `dial` once a permit is available. `has_timed_out` refers to the broker's previous
    /// dial.
    pub async fn run_dial<T>(&self, has_timed_out: bool, dial: impl Future<Output = T>) -> T {
        if has_timed_out {
            let _permit = self.retry_permits.acquire().await;
            return dial.await;
        }
        let mut dial = pin!(dial);
        let permit = self.permits.acquire().await;
        if let Ok(result) = timeout(PERMIT_TIMEOUT, &mut dial).await {
            return result;
        }
        drop(permit);
        dial.await
    }
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;
    use tokio::time::{Instant, sleep};

    use super::*;

    #[tokio::test]
    async fn only_retries_after_a_timeout_wait_for_slow_dials() {
        let (limiter, start, dial_duration) =
            (DialLimiter::default(), Instant::now(), 5 * PERMIT_TIMEOUT);
        let dial = async || {
            let wait_time = start.elapsed();
            sleep(dial_duration).await;
            wait_time
        };
        let exceed_limit = |has_timed_out| {
            join_all(
                (0..=MAX_CONCURRENT_DIALS)
                    .map(|_| limiter.run_dial(has_timed_out, dial()))
                    .collect::<Vec<_>>(),
            )
        };
        let (retry_waits, first_waits) = tokio::join!(exceed_limit(true), exceed_limit(false));
        assert!(retry_waits[MAX_CONCURRENT_DIALS] >= dial_duration, "{retry_waits:?}");
        assert!(
            (PERMIT_TIMEOUT..dial_duration).contains(&first_waits[MAX_CONCURRENT_DIALS]),
            "{first_waits:?}"
        );
    }
}
