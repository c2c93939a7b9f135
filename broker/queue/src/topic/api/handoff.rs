//! The sending side of handoff. The hub's side is in `receive`.

use std::collections::VecDeque;
use std::task::{Poll, Waker};

use nsq_log::Position;
use nsq_peer::HandoffOptions;
use nsq_settings::Acks;

use crate::handoff::{Payload, SendContext, UnackedBatch};
use crate::queue::Queue;
use crate::{HubLink, LinkPriority, Now, Topic};

impl Topic {
    /// Appends the next [`nsq_peer::Handoff`] for a hub to `output`, and returns its options. A new
    /// connection first gets the batches that the previous one left unacknowledged.
    pub fn poll_handoff(
        &mut self,
        link: HubLink,
        output: &mut Vec<u8>,
        waker: &Waker,
        now: Now,
    ) -> Poll<HandoffOptions> {
        if !self.sender.register_link(link, waker, now.monotonic) {
            return Poll::Pending;
        }
        while let Some(batches) = self.sender.take_timed_out(link.hub, &self.routing, now.monotonic)
        {
            self.requeue_unacked(batches, now);
        }
        self.revoke_unsent(link, now);
        let Self { cursors, log, appender, routing, .. } = self;
        let mut context = SendContext {
            cursors,
            log,
            dedup_window: appender.dedup_window_mut(),
            routing,
            link,
            now,
        };
        let is_replication_sufficient = self.settings.acks == Some(Acks::Replicated);
        let mut options = HandoffOptions { is_replication_sufficient, ..HandoffOptions::default() };
        let old_length = output.len();
        let deadline = self.sender.encode_frame(output, &mut options, &mut context);
        self.timers.schedule_dispatch(deadline);
        if output.len() == old_length {
            return Poll::Pending;
        }
        self.timers.schedule_periodic_maintenance(now.monotonic);
        Poll::Ready(options)
    }

    /// Sets the priority of `link`, or `None` once it has closed.
    pub fn set_link_priority(&mut self, link: HubLink, priority: Option<LinkPriority>, now: Now) {
        self.update_cursors(now, |topic| topic.sender.set_link_priority(link, priority));
    }

    /// Drops the batches up to `sequence`, which the hub has flushed.
    pub fn handle_handoff_ack(&mut self, link: HubLink, stream_id: u64, sequence: u64, now: Now) {
        let Self { sender, cursors, routing, .. } = self;
        let Some(is_deliverable) =
            sender.handle_ack(link.hub, stream_id, sequence, cursors, routing, now.monotonic)
        else {
            return;
        };
        self.timers.schedule_periodic_maintenance(now.monotonic);
        if is_deliverable {
            self.update_cursors(now, |_| {});
        }
    }

    /// Handles a hub's rejection of all unacknowledged batches. Returns false if the stream had
    /// already been replaced.
    pub fn handle_handoff_rejection(&mut self, link: HubLink, stream_id: u64, now: Now) -> bool {
        let Some(batches) =
            self.sender.handle_rejection(link.hub, stream_id, &self.routing, now.monotonic)
        else {
            return false;
        };
        self.timers.schedule_dispatch(self.sender.find_deadline(self.routing.route, now.monotonic));
        if batches.is_empty() {
            self.revoke_unsent(link, now);
        } else {
            self.requeue_unacked(batches, now);
        }
        true
    }

    /// Whether no message waits for a link or for a hub's acknowledgement.
    pub fn is_handoff_idle(&self, now: Now) -> bool {
        self.sender.is_idle(&self.cursors, &self.routing, now)
    }

    /// Returns the position before which every message is finished or acknowledged by a hub.
    pub fn find_handed_off_position(&self) -> Position {
        let iter_durable =
            || self.cursors.iter().filter(|queue| !queue.is_ephemeral() && !queue.is_retention());
        let delayed = iter_durable().flat_map(|queue| queue.cursor().delay_queue().iter_ranges());
        let in_flight = iter_durable().flat_map(Queue::iter_in_flight);
        let ranges = self.sender.iter_unacked().chain(delayed).chain(in_flight);
        let backlog_starts = iter_durable().filter_map(|queue| queue.cursor().find_queued_start());
        let spilled_starts = iter_durable()
            .filter_map(|queue| queue.cursor().delay_queue().iter_runs().next())
            .map(|run| Position::start_of(run.segment()));
        ranges
            .map(|range| range.position())
            .chain(spilled_starts)
            .chain(backlog_starts)
            .fold(self.log.end(), Position::min)
    }

    /// The position before which messages may have been dropped as corrupt. They count as finished
    /// in [`Self::find_handed_off_position`].
    pub fn loss_position(&self) -> Position {
        self.log.loss_position()
    }

    /// Takes back the direct deliveries of the batches that must be sent again on `link`.
    fn revoke_unsent(&mut self, link: HubLink, now: Now) {
        if self.sender.revoke_unsent(link.hub, &mut self.cursors, now.monotonic) {
            self.update_cursors(now, |_| {});
        }
    }

    /// Puts `batches` back at the front of their cursors, in their original order.
    fn requeue_unacked(&mut self, batches: VecDeque<UnackedBatch>, now: Now) {
        self.update_cursors(now, |topic| {
            for mut batch in batches.into_iter().rev() {
                batch.revoke_direct_handoffs(&mut topic.cursors, now.monotonic);
                let UnackedBatch { payload, cursor_ids, .. } = batch;
                match payload {
                    Payload::Keys(keys) => topic.appender.dedup_window_mut().restore(keys.iter()),
                    Payload::Messages(messages) => {
                        for id in cursor_ids {
                            if let Some(queue) = topic.cursors.get_mut(id) {
                                queue.cursor_mut().schedule_first(messages.due, messages.range);
                            }
                        }
                    }
                }
            }
            topic.fan_out_topic_cursor();
        });
    }
}
