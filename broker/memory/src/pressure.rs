/// The heap thresholds at which a broker restricts its memory use, in ascending order.
#[derive(Clone, Copy)]
pub enum MemoryPressure {
    /// Idle buffers are freed immediately.
    Low,
    /// New topics, channels and deferred publishes are rejected, and stalled clients are
    /// disconnected.
    Moderate,
    /// Large commands are read one at a time, and deliveries are throttled.
    High,
    /// Only the first few connections from each address are accepted.
    Critical,
    /// No connection is accepted.
    Exhausted,
}
