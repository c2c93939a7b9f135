use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, Read};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use fastrand::Rng;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::{Inbox, Network, Packet, Payload};
use crate::node::Node;
use crate::process::{TICK, get_elapsed_time};

/// One end of a connection. Its send buffer is unbounded.
pub struct Socket {
    network: Network,
    id: u64,
    rng: Rng,
    max_latency: Duration,
    /// Of this end, and of its peer.
    nodes: [Node; 2],
    inboxes: [Inbox; 2],
    receiver: UnboundedReceiver<Vec<u8>>,
    unread_bytes: VecDeque<u8>,
    is_read_closed: bool,
    last_arrival_time: Duration,
}

impl Socket {
    /// Creates both ends of a connection. Each id also seeds the latencies of its end.
    pub(super) fn create_pair(
        network: &Network,
        nodes: [Node; 2],
        ids: [u64; 2],
        max_latency: Duration,
    ) -> [Self; 2] {
        let [(first_inbox, first_receiver), (second_inbox, second_receiver)] =
            [(); 2].map(|()| unbounded_channel());
        let inboxes = [first_inbox, second_inbox];
        [(0, first_receiver), (1, second_receiver)].map(|(index, receiver)| Self {
            network: network.clone(),
            id: ids[index],
            rng: Rng::with_seed(ids[index]),
            max_latency,
            nodes: [nodes[index], nodes[1 - index]],
            inboxes: [inboxes[index].clone(), inboxes[1 - index].clone()],
            receiver,
            unread_bytes: VecDeque::new(),
            is_read_closed: false,
            last_arrival_time: Duration::ZERO,
        })
    }

    /// The node of the other end.
    pub fn peer(&self) -> Node {
        self.nodes[1]
    }

    pub(super) fn send(&mut self, payload: Payload) {
        let latency = TICK + (self.max_latency - TICK).mul_f32(self.rng.f32().powi(4));
        let arrival_time = self.last_arrival_time.max(get_elapsed_time() + latency);
        self.last_arrival_time = arrival_time;
        let [source, destination] = self.nodes;
        self.network.enqueue(Packet {
            source,
            destination,
            arrival_time,
            socket_id: self.id,
            payload,
        });
    }

    fn send_data(&mut self, bytes: Vec<u8>) {
        let [source_inbox, destination_inbox] = self.inboxes.clone();
        self.send(Payload::Data { bytes, destination_inbox, source_inbox });
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.send_data(Vec::new());
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        if self.unread_bytes.is_empty() && !self.is_read_closed {
            self.unread_bytes = ready!(self.receiver.poll_recv(context)).unwrap_or_default().into();
            self.is_read_closed = self.unread_bytes.is_empty();
        }
        let len = self.unread_bytes.len().min(buffer.remaining());
        self.unread_bytes.read_exact(buffer.initialize_unfilled_to(len))?;
        buffer.advance(len);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        _: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        if self.is_read_closed && self.inboxes[1].is_closed() {
            return Poll::Ready(Err(ErrorKind::BrokenPipe.into()));
        }
        let bytes = Vec::from_iter(slices.iter().map(|slice| &**slice)).concat();
        let len = bytes.len();
        if len > 0 {
            self.send_data(bytes);
        }
        Poll::Ready(Ok(len))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        self.send_data(Vec::new());
        Poll::Ready(Ok(()))
    }
}
