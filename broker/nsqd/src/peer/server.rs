//! The hub's end of a data link, which receives handoffs and serves prefetch subscriptions.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::task::Poll;

use futures::StreamExt;
use futures::stream::{BoxStream, once, poll_fn};
use nsq_catalog::{Catalog, CatalogKey, CatalogUpdate};
use nsq_link::{IDLE_TIMEOUT, Link};
use nsq_net::Role;
use nsq_peer::{
    CatalogDelta, DirectDelivery, Handoff, HandoffOptions, ISOLATION_VERSION, PeerFrame,
    REPLICATION_VERSION, RejectReason,
};
use nsq_queue::{ConsumerKey, ConsumerKind, Nanos, ReceiveError};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::timeout;

use super::catalog_sync::CatalogSync;
use super::create_protocol_error;
use super::driver::{FrameHandler, run_link};
use super::link_rights::{LinkPeer, LinkRights};
use super::outbox::{Outbox, SourceGuard};
use super::rejection::convert_publish_error;
use crate::Broker;
use crate::services::{AccessDenied, Subscription};
use crate::worker::TopicHandle;

/// Runs the hub's end of `link` until it fails, or until the broker shuts down, which returns `Ok`.
/// It also sends the frames of `announcements`.
pub async fn serve_broker<S: AsyncRead + AsyncWrite + Unpin>(
    broker: Arc<Broker>,
    link: Link<S>,
    peer: LinkPeer,
    announcements: Option<BoxStream<'static, Vec<u8>>>,
) -> io::Result<()> {
    // The first delta must be a complete catalog, because a sidecar frees messages based on it.
    // Hubs get the history from each other, so only a sidecar waits for that.
    let is_complete: fn(&Catalog) -> bool =
        if peer.role == Role::Sidecar { Catalog::has_history } else { Catalog::has_desired_state };
    timeout(IDLE_TIMEOUT, broker.wait_for_catalog(is_complete)).await?;
    let peer_shard = match peer.role {
        Role::Hub if link.version() >= REPLICATION_VERSION => link.peer_shard(),
        Role::Hub => nsq_catalog::parse_ordinal(link.peer_name()),
        Role::Sidecar | Role::Discovery => None,
    };
    let mut server = PeerServer {
        broker: broker.clone(),
        rights: LinkRights::new(broker.clone(), peer, link.version()),
        peer_shard,
        link_version: link.version(),
        catalog_sync: CatalogSync::new(peer_shard.is_none(), link.version()),
        subscriptions: BTreeMap::new(),
        announcements,
        _announcement_source: None,
        pending_replies: Arc::default(),
    };
    run_link(&broker, link, &mut server).await
}

/// The state of the hub's end of one link.
struct PeerServer {
    broker: Arc<Broker>,
    rights: LinkRights,
    /// `None` unless the peer is the broker of a shard.
    peer_shard: Option<u32>,
    link_version: u32,
    catalog_sync: CatalogSync,
    /// The peer's subscriptions by id, each with the source of its message frames.
    subscriptions: BTreeMap<u64, (SourceGuard, Subscription)>,
    /// It moves to the outbox when the link starts.
    announcements: Option<BoxStream<'static, Vec<u8>>>,
    _announcement_source: Option<SourceGuard>,
    /// Has one more reference for each reply that waits for a flush.
    pending_replies: Arc<()>,
}

impl FrameHandler for PeerServer {
    fn handle_frame(
        &mut self,
        frame: PeerFrame,
        payload: &[u8],
        outbox: &mut Outbox,
    ) -> io::Result<()> {
        match frame {
            PeerFrame::Heartbeat => {}
            PeerFrame::CatalogDelta => {
                let CatalogDelta { update, .. } = CatalogDelta::decode_payload(payload)?;
                // The handoff or subscription that needs a creation reports its denial.
                _ = self.rights.merge_update(update);
            }
            PeerFrame::Handoff { topic } | PeerFrame::Subscribe { topic, .. }
                if !nsq_protocol::name::is_valid(topic) =>
            {
                // The name's length is not bounded yet.
                let prefix = &topic[..topic.floor_char_boundary(100)];
                return Err(create_protocol_error(format_args!("invalid topic name {prefix:?}")));
            }
            PeerFrame::Handoff { topic } => {
                let (handoff, options) = Handoff::decode_payload(payload)?;
                self.handle_handoff(topic, &handoff, &options, outbox)?
            }
            PeerFrame::Totals { topic, totals } => {
                if nsq_protocol::name::is_valid(topic)
                    && let totals = self.rights.filter_totals(topic, totals)
                    && (totals.published > 0 || !totals.finished.is_empty())
                    && let Some(topic) = self.broker.catalog().get_or_open_topic(topic)
                {
                    topic.add_reported_totals(&totals);
                }
            }
            PeerFrame::Subscribe { subscription_id, topic, channel, creation_time } => {
                self.handle_subscribe(subscription_id, topic, channel, creation_time, outbox)
            }
            PeerFrame::FlowUpdate { subscription_id, update } => {
                if let Some((_, subscription)) = self.subscriptions.get(&subscription_id) {
                    let failures = nsq_peer::decode_all(payload).ok_or_else(|| {
                        create_protocol_error("invalid failures after a flow update")
                    })?;
                    subscription.with_topic(|topic, key, now| {
                        topic.handle_flow_update(key, update, now);
                        topic.handle_failures(key, failures, now);
                    });
                }
            }
            PeerFrame::Unsubscribe { subscription_id } => {
                self.subscriptions.remove(&subscription_id);
            }
            PeerFrame::HandoffAck { .. }
            | PeerFrame::HandoffRejection { .. }
            | PeerFrame::LedShards(_)
            | PeerFrame::Quiescing
            | PeerFrame::Messages { .. } => {
                return Err(create_protocol_error(
                    "a client sent a frame type that only hubs send",
                ));
            }
        }
        Ok(())
    }

    fn handle_broker_change(&mut self, outbox: &mut Outbox) {
        self.catalog_sync.send_changes(&self.broker, outbox);
        self.end_denied_subscriptions(outbox);
        if self.link_version >= REPLICATION_VERSION
            && self.broker.lifecycle().has_stopped_delivery()
        {
            outbox.send(PeerFrame::Quiescing.encode());
        }
        if let Some(announcements) = self.announcements.take() {
            self._announcement_source = Some(outbox.add_source(announcements));
        }
    }

    fn catalog_sync(&mut self) -> &mut CatalogSync {
        &mut self.catalog_sync
    }

    fn handle_tick(&mut self, outbox: &mut Outbox) {
        self.rights.update_identity();
        self.end_denied_subscriptions(outbox);
    }
}

impl PeerServer {
    /// Ends the subscriptions that the peer may no longer have, which requeues their messages.
    fn end_denied_subscriptions(&mut self, outbox: &mut Outbox) {
        if self.rights.take_changed() && !self.rights.is_administrator() {
            self.subscriptions.retain(|&subscription_id, (_, subscription)| {
                let (topic, channel) = (subscription.topic().name(), subscription.channel_name());
                let is_allowed = self.rights.authorize_subscription(topic, channel).is_ok();
                if !is_allowed {
                    outbox.send(PeerFrame::Unsubscribe { subscription_id }.encode());
                }
                is_allowed
            });
        }
    }

    /// Adds channels, given by name and creation time, that the peer uses before its catalog delta
    /// has arrived. A channel that was deleted after that time stays deleted. Fails if one exceeds a quota.
    fn merge_channels<'a>(
        &self,
        topic: &str,
        channels: impl Iterator<Item = (&'a str, Nanos)>,
    ) -> Result<(), AccessDenied> {
        let creations = channels
            .map(|(name, creation_time)| (CatalogKey::for_channel(topic, name), creation_time))
            .filter(|(key, _)| !key.is_ephemeral());
        self.rights.merge_update(CatalogUpdate::from_creations(creations))
    }

    /// Authorizes `handoff`, and adds the channels that its batches are for.
    fn admit_handoff(&mut self, name: &str, handoff: &Handoff) -> Result<(), AccessDenied> {
        self.rights.authorize_handoff(name, handoff)?;
        let has_all_channels = (self.broker.topics().get(name))
            .and_then(|topic| topic.with_topic(|topic, _| topic.has_all_channels(handoff)));
        if has_all_channels == Some(true) {
            return Ok(());
        }
        self.merge_channels(
            name,
            handoff.cursors.iter().map(|cursor| (cursor.name, cursor.created)),
        )
    }

    /// Writes the batches of `handoff` to the topic, and replies once they are flushed or replicated.
    fn handle_handoff(
        &mut self,
        name: &str,
        handoff: &Handoff,
        options: &HandoffOptions,
        outbox: &mut Outbox,
    ) -> io::Result<()> {
        let (link_version, stream_id) = (self.link_version, handoff.stream_id);
        let encode_reply = move |topic: &str, sequence, rejection| {
            PeerFrame::encode_handoff_reply(link_version, topic, stream_id, sequence, rejection)
        };
        if let Err(denial) = self.admit_handoff(name, handoff) {
            let sequence = (self.broker.topics().get(name)).and_then(|topic| {
                topic.with_topic(|topic, _| topic.last_flushed_sequence(stream_id))
            });
            let reason = RejectReason::Unauthorized { denial: denial.to_string() };
            outbox.send(encode_reply(name, sequence.unwrap_or(0), Some(reason)));
            return Ok(());
        }
        let topic = match self.broker.catalog().get_or_create_topic(name) {
            Ok(topic) => topic,
            Err(error) => {
                let reason = RejectReason::OpenFailed { cause: error.to_string() };
                outbox.send(encode_reply(name, 0, Some(reason)));
                return Ok(());
            }
        };

        if let Some(reason) = self.check_quorum(&topic, handoff) {
            let sequence = topic.with_topic(|topic, _| topic.last_flushed_sequence(stream_id));
            outbox.send(encode_reply(name, sequence.unwrap_or(0), Some(reason)));
            return Ok(());
        }

        let direct_deliveries = self.resolve_direct_deliveries(&topic, options);
        let flush_generation = topic.flush_generation();
        let received = topic.with_topic(|topic, now| {
            let result = topic.receive_direct_handoff(
                handoff,
                options,
                &direct_deliveries,
                self.peer_shard,
                now,
            );
            (topic.last_received_sequence(stream_id), result)
        });
        let (sequence, rejection) = match received {
            Some((sequence, Ok(()))) => (sequence, None),
            Some((sequence, Err(error))) => {
                (sequence, Some(self.convert_receive_error(error, handoff, sequence)?))
            }
            None => (0, Some(RejectReason::TopicDeleted)),
        };

        let flush = if options.is_replication_sufficient {
            topic.request_replication(flush_generation)
        } else {
            topic.request_flush(flush_generation)
        };
        let pending_reply = self.pending_replies.clone();
        outbox.send_when_ready(async move {
            let _pending_reply = pending_reply;
            match flush.await {
                Ok(()) => encode_reply(topic.name(), sequence, rejection),
                Err(_) => encode_reply(topic.name(), 0, Some(RejectReason::FlushFailed)),
            }
        });
        Ok(())
    }

    /// Returns the batch index and the consumer of each direct delivery that names an open
    /// subscription to `topic`. The batches of the others are queued as usual.
    fn resolve_direct_deliveries(
        &self,
        topic: &Arc<TopicHandle>,
        options: &HandoffOptions,
    ) -> Vec<(u32, ConsumerKey)> {
        let resolve = |&DirectDelivery { batch_index, subscription_id }| {
            let (_, subscription) = self.subscriptions.get(&subscription_id)?;
            Arc::ptr_eq(subscription.topic(), topic)
                .then(|| (batch_index, subscription.consumer_key()))
        };
        options.direct_deliveries.iter().filter_map(resolve).collect()
    }

    /// Returns a rejection if the shard cannot commit, so that the sender tries another one at once.
    fn check_quorum(&self, topic: &TopicHandle, handoff: &Handoff) -> Option<RejectReason> {
        let shard = self.broker.node().ordinal().filter(|_| !self.broker.has_quorum())?;
        let home = (self.broker.catalog())
            .read(|catalog| catalog.get(&CatalogKey::for_topic(topic.name()))?.home());
        let is_only_target =
            self.peer_shard == Some(shard) || home.is_some_and(|home| home.hub == shard);
        // A rejection makes the sender repeat its unacknowledged batches under a new stream id. If
        // they can only return here, that would duplicate those that are written, and gain nothing.
        let last_sequence =
            topic.with_topic(|topic, _| topic.last_received_sequence(handoff.stream_id))?;
        let has_unacked_writes =
            last_sequence >= handoff.first_sequence || Arc::strong_count(&self.pending_replies) > 1;
        (!(is_only_target && has_unacked_writes)).then_some(RejectReason::NoQuorum { shard })
    }

    /// Returns the reason to send for `error`, or a protocol error if `handoff` is malformed.
    fn convert_receive_error(
        &self,
        error: ReceiveError,
        handoff: &Handoff,
        last_sequence: u64,
    ) -> io::Result<RejectReason> {
        match error {
            ReceiveError::SequenceGap => Ok(RejectReason::SequenceGap {
                expected: last_sequence + 1,
                received: handoff.first_sequence,
            }),
            ReceiveError::WrongHub => Ok(RejectReason::WrongHub),
            ReceiveError::Publish(error) => Ok(convert_publish_error(error, self.broker.memory())),
            ReceiveError::Malformed => Err(create_protocol_error(error)),
        }
    }

    /// Adds the peer as a consumer of `channel`, or ends the subscription if that is impossible.
    fn handle_subscribe(
        &mut self,
        subscription_id: u64,
        topic: &str,
        channel: &str,
        creation_time: Nanos,
        outbox: &mut Outbox,
    ) {
        let key = CatalogKey::for_channel(topic, channel);
        let is_allowed = key.is_valid()
            && self.rights.authorize_subscription(topic, channel).is_ok()
            && self.merge_channels(topic, [(channel, creation_time)].into_iter()).is_ok();
        let can_subscribe = is_allowed
            && self.broker.leadership().is_some()
            && (key.is_ephemeral() || self.broker.catalog().read(|catalog| catalog.contains(&key)));
        let supports_isolation = self.link_version >= ISOLATION_VERSION;
        let consumer_kind = ConsumerKind::Downstream { supports_isolation };
        let encode_unsubscribe = move || PeerFrame::Unsubscribe { subscription_id }.encode();
        let Some(Ok(subscription)) =
            can_subscribe.then(|| self.broker.subscribe(topic, channel, consumer_kind))
        else {
            return outbox.send(encode_unsubscribe());
        };

        let (topic, key) = (subscription.topic().clone(), subscription.consumer_key());
        let frames = poll_fn(move |cx| {
            let mut batches = Vec::new();
            let poll = topic
                .with_topic(|topic, now| topic.poll_output(key, &mut batches, cx.waker(), now));
            let encode_messages = |()| {
                PeerFrame::Messages { subscription_id }
                    .encode_with_payload(|buffer| buffer.extend_from_slice(&batches))
            };
            poll.unwrap_or(Poll::Ready(None)).map(|output| output.map(encode_messages))
        });
        let source = outbox.add_source(frames.chain(once(async move { encode_unsubscribe() })));
        self.subscriptions.insert(subscription_id, (source, subscription));
    }
}
