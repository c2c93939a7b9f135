//! Checks that the ordered topic never has two deliverers, by watching what the hubs write.

use std::collections::BTreeMap;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::network::Socket;
use crate::process::get_elapsed_time;
use crate::shared_state::SharedState;

/// Only the bodies of the ordered topic start with this.
const ORDERED_BODY_MARKER: &str = r#"{"once":"#;

/// The times at which each leader of a shard has sent messages of the ordered topic.
#[derive(Debug, Default)]
pub struct DeliveryMonitor {
    /// The last epoch of each shard and hub that has led it.
    epochs: BTreeMap<(u32, u32), u64>,
    /// The first and the last time, by shard and epoch.
    intervals: BTreeMap<(u32, u64), (Duration, Duration)>,
}

impl DeliveryMonitor {
    /// Records that the arbiter has made `hub` the leader of `shard`.
    pub fn record_leader(&mut self, shard: u32, hub: u32, epoch: u64) {
        self.epochs.insert((shard, hub), epoch);
    }

    /// Whether a delivery was observed. One through the leading hub's own local broker is not.
    pub fn has_deliveries(&self) -> bool {
        !self.intervals.is_empty()
    }

    /// Asserts that no leader has delivered after its successor began to.
    pub fn assert_single_deliverer(&self) {
        let intervals = Vec::from_iter(&self.intervals);
        for [(old, (_, last_time)), (new, (first_time, _))] in intervals.array_windows() {
            assert!(
                old.0 != new.0 || last_time < first_time,
                "the (shard, epoch) {old:?} delivered at {last_time:?}, and {new:?} at {first_time:?}"
            );
        }
    }

    fn record_delivery(&mut self, shard: u32, hub: u32) {
        let (epoch, now) = (self.epochs[&(shard, hub)], get_elapsed_time());
        self.intervals.entry((shard, epoch)).or_insert((now, now)).1 = now;
    }
}

/// A connection that a hub has accepted.
pub struct MonitoredSocket {
    socket: Socket,
    shared: Arc<SharedState>,
    /// The shard and the hub, if a shard's broker serves the connection.
    server: Option<(u32, u32)>,
}

impl MonitoredSocket {
    /// Wraps `socket`, whose writes are ignored until [`Self::set_server`].
    pub fn new(socket: Socket, shared: Arc<SharedState>) -> Self {
        Self { socket, shared, server: None }
    }

    /// Attributes the writes to the broker of `shard` on `hub`.
    pub fn set_server(self, shard: Option<u32>, hub: u32) -> Self {
        Self { server: shard.map(|shard| (shard, hub)), ..self }
    }
}

impl AsyncRead for MonitoredSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(context, buffer)
    }
}

impl AsyncWrite for MonitoredSocket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let is_marker = |window: &[u8]| window == ORDERED_BODY_MARKER.as_bytes();
        if let Some((shard, hub)) = self.server
            && bytes.windows(ORDERED_BODY_MARKER.len()).any(is_marker)
        {
            self.shared.delivery_monitor.lock().record_delivery(shard, hub);
        }
        Pin::new(&mut self.socket).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
