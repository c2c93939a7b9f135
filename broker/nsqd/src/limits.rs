//! Keeps connections within the broker's memory budget. `docs/limits.md` lists the thresholds.

mod compression_budget;
mod connection_limiter;
pub mod link;
mod read_throttle;
mod stall_timeout;

pub use compression_budget::{CompressionBudget, CompressionPermit};
pub use connection_limiter::ConnectionLimiter;
pub use read_throttle::ReadThrottle;
pub use stall_timeout::StallTimeout;
