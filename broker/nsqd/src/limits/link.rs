//! The limits on peer links, which are derived from the memory limit.

use std::sync::Arc;

use nsq_link::MAX_FRAME_LEN;
use nsq_memory::MemoryBudget;
use nsq_net::ConnectionSet;

use super::connection_limiter::{ConnectionLimiter, get_descriptor_limit};

/// The memory reserved per TLS handshake, about five times what a peer can make one allocate.
const BYTES_PER_HANDSHAKE: usize = 512 << 10;

/// Lets a thousand sidecars reconnect to a hub at once.
const MAX_HANDSHAKE_COUNT: usize = 1024;

/// The memory reserved per link, about three times what an idle link allocates.
const BYTES_PER_LINK: usize = 64 << 10;

/// Creates the bounded set of connections whose peers have not authenticated yet.
pub fn create_handshake_set(memory: &MemoryBudget) -> ConnectionSet {
    let max_count = (memory.limit() / BYTES_PER_HANDSHAKE).min(get_descriptor_limit() / 8);
    ConnectionSet::new(max_count.min(MAX_HANDSHAKE_COUNT))
}

/// Creates the limiter for links whose peers have authenticated.
pub fn create_link_limiter(memory: Arc<MemoryBudget>) -> ConnectionLimiter {
    ConnectionLimiter::new(memory, BYTES_PER_LINK)
}

/// Returns the maximum length of a data frame. Handling one needs up to three copies of it.
pub fn get_max_data_frame_len(memory: &MemoryBudget) -> usize {
    (memory.limit() / 4).min(MAX_FRAME_LEN)
}

/// Returns the maximum length of a control frame. Parsed JSON takes several times its length.
pub fn get_max_control_frame_len(memory: &MemoryBudget) -> usize {
    (memory.limit() / 16).min(MAX_FRAME_LEN)
}
