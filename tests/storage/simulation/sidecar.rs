//! A fault-free sidecar that hands off every message to the broker under test.

use std::collections::VecDeque;
use std::task::Waker;

use fastrand::Rng;
use nsq_log::Directory;
use nsq_peer::Handoff;
use nsq_protocol::Bodies;
use nsq_queue::{DesiredTopic, HandoffTarget, HubLink, Nanos, Now, Route, Routing, Topic};

use crate::broker::{SizeLimits, build_config};
use crate::model::MessageNumber;

/// An in-memory topic and its link to the hub.
pub struct Sidecar {
    topic: Topic,
    link: HubLink,
    /// Each message that the hub has not acknowledged, with the log's end position after its
    /// append.
    pub unacked: VecDeque<(MessageNumber, nsq_log::Position)>,
    /// The stream id and last sequence number that the hub accepted, until a flush covers it.
    pub pending_ack: Option<(u64, u64)>,
}

impl Sidecar {
    /// Creates a sidecar that routes all messages through hub 0.
    pub fn new(rng: &mut Rng, now: Now) -> Self {
        let config = build_config(SizeLimits { segment_bytes: 1 << 20, quota: u64::MAX }, rng);
        let mut topic = Topic::open(Directory::in_memory(), config, now).unwrap();
        let (hub, route) = (HandoffTarget::Only(0), Route::ThroughHub);
        let routing = Routing {
            fans_out_locally: false,
            ingress_target: hub,
            cursor_target: hub,
            route,
            ..Routing::default()
        };
        topic.reconcile(&DesiredTopic { routing, ..DesiredTopic::default() }, now).unwrap();
        let link = HubLink { hub: 0, connection_id: 1 };
        Self { topic, link, unacked: VecDeque::new(), pending_ack: None }
    }

    /// Publishes `bodies`, which hold the messages in `numbers`.
    pub fn publish(&mut self, numbers: &[MessageNumber], bodies: Bodies, delay: Nanos, now: Now) {
        self.topic.publish(&[bodies], delay, now).unwrap();
        self.unacked.extend(numbers.iter().map(|number| (*number, self.topic.log_end())));
    }

    /// Sends the next handoff to `hub`, if there is one. Returns false if the hub rejects it.
    pub fn hand_off(&mut self, hub: &mut Topic, now: Now) -> bool {
        let mut frame = Vec::new();
        if self.topic.poll_handoff(self.link, &mut frame, Waker::noop(), now).is_ready() {
            let handoff: Handoff = postcard::from_bytes(&frame).unwrap();
            let outcome = hub.receive_handoff(&handoff, None, now);
            tracing::info!(?outcome, handoff.stream_id, handoff.first_sequence, "handoff");
            self.pending_ack =
                Some((handoff.stream_id, hub.last_received_sequence(handoff.stream_id)));
            hub.request_flush();
            if outcome.is_err() {
                self.handle_rejection(handoff.stream_id, now);
            }
            return outcome.is_ok();
        }
        true
    }

    /// Handles a handoff acknowledgment and returns the messages that only the hub now stores.
    pub fn handle_ack(
        &mut self,
        (stream_id, sequence): (u64, u64),
        now: Now,
    ) -> Vec<MessageNumber> {
        self.topic.handle_handoff_ack(self.link, stream_id, sequence, now);
        let acked_position = self.topic.find_handed_off_position();
        let count = self.unacked.partition_point(|(_, end)| *end <= acked_position);
        self.unacked.drain(..count).map(|(number, _)| number).collect()
    }

    /// Handles the hub's rejection of a handoff on `stream_id`.
    pub fn handle_rejection(&mut self, stream_id: u64, now: Now) {
        self.topic.handle_handoff_rejection(self.link, stream_id, now);
    }

    /// Replaces the connection, so that unacknowledged batches are resent.
    pub fn reconnect(&mut self) {
        self.link.connection_id += 1;
        self.pending_ack = None;
    }
}
