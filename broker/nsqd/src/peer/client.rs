//! The client end of a data link, which hands messages off to a hub and prefetches from it.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use std::task::Poll;

use futures::stream::poll_fn;
use nsq_catalog::{CatalogKey, parse_ordinal};
use nsq_link::Link;
use nsq_peer::{CatalogDelta, HANDOFF_OPTIONS_VERSION, PeerFrame, RejectReason, ShardEpochs};
use nsq_queue::LinkPriority;
use tokio::io::{AsyncRead, AsyncWrite};

use super::catalog_sync::CatalogSync;
use super::create_protocol_error;
use super::driver::{FrameHandler, run_link};
use super::outbox::{Outbox, SourceGuard};
use super::rejection::RejectionLogFilter;
use super::remote_subscription::RemoteSubscription;
use crate::Broker;
use crate::services::{HubRegistration, SupersededSignal};
use crate::worker::TopicHandle;

/// Receives each announcement of the shards that a hub leads.
pub type ShardListener<'a> = &'a (dyn Fn(ShardEpochs) + Sync);

/// Runs the client end of `link` until it fails, or until the broker shuts down, which returns `Ok`.
pub async fn run_client<S: AsyncRead + AsyncWrite + Unpin>(
    broker: Arc<Broker>,
    link: Link<S>,
    (registration, superseded_signal): (HubRegistration, SupersededSignal),
    on_shards: ShardListener<'_>,
) -> io::Result<()> {
    let is_own_leader = parse_ordinal(link.peer_name()) == Some(registration.link().hub);
    let mut client = PeerClient {
        broker: broker.clone(),
        registration,
        on_shards,
        link_version: link.version(),
        priority: if is_own_leader { LinkPriority::OwnLeader } else { LinkPriority::ForeignLeader },
        catalog_sync: CatalogSync::new(false, link.version()),

        handoff_sources: BTreeMap::new(),
        subscriptions: BTreeMap::new(),
        last_subscription_id: 0,
        needs_resubscribe: false,
        rejection_log_filter: RejectionLogFilter::default(),
    };
    tokio::select! {
        biased;
        _ = superseded_signal => Err(io::Error::other("a later link to the shard has replaced it")),
        result = run_link(&broker, link, &mut client) => result,
    }
}

/// The state of the client end of one link.
struct PeerClient<'a> {
    broker: Arc<Broker>,
    /// Handoff and prefetch wait until it has the hub's catalog, or they could recreate a deleted
    /// channel.
    registration: HubRegistration,
    on_shards: ShardListener<'a>,
    link_version: u32,
    priority: LinkPriority,
    catalog_sync: CatalogSync,

    /// The source of each topic's handoff frames, by topic name.
    handoff_sources: BTreeMap<String, (Arc<TopicHandle>, SourceGuard)>,
    subscriptions: BTreeMap<u64, RemoteSubscription>,
    last_subscription_id: u64,
    /// The hub has ended a subscription, which the next tick opens again if it is still needed.
    needs_resubscribe: bool,
    rejection_log_filter: RejectionLogFilter,
}

impl FrameHandler for PeerClient<'_> {
    fn handle_frame(
        &mut self,
        frame: PeerFrame,
        payload: &[u8],
        outbox: &mut Outbox,
    ) -> io::Result<()> {
        match frame {
            PeerFrame::Heartbeat => {}
            PeerFrame::CatalogDelta => {
                self.handle_catalog_delta(CatalogDelta::decode_payload(payload)?, outbox)
            }
            PeerFrame::HandoffAck { topic, stream_id, sequence, rejection_text } => {
                let reason = rejection_text.map(|text| RejectReason::Unclassified(text.to_owned()));
                self.handle_handoff_reply(topic, stream_id, sequence, reason)
            }
            PeerFrame::HandoffRejection { topic, stream_id, sequence, reason } => {
                self.handle_handoff_reply(topic, stream_id, sequence, Some(reason.clone()));
                // The dialer then tries the store of another hub.
                if self.registration.is_unreplicated_store()
                    && !matches!(
                        reason,
                        RejectReason::SequenceGap { .. } | RejectReason::Unauthorized { .. }
                    )
                {
                    return Err(io::Error::other(reason));
                }
            }
            PeerFrame::LedShards(epochs) => (self.on_shards)(epochs),
            PeerFrame::Quiescing => {
                self.priority = LinkPriority::Quiescing;
                self.set_topic_priorities(Some(self.priority));
            }
            PeerFrame::Messages { subscription_id } => {
                if let Some(subscription) = self.subscriptions.get(&subscription_id) {
                    subscription.handle_messages(payload)?;
                }
            }
            PeerFrame::Unsubscribe { subscription_id } => {
                if self.subscriptions.remove(&subscription_id).is_some() {
                    outbox.send(PeerFrame::Unsubscribe { subscription_id }.encode());
                    self.needs_resubscribe = true;
                }
            }
            PeerFrame::Handoff { .. }
            | PeerFrame::Totals { .. }
            | PeerFrame::Subscribe { .. }
            | PeerFrame::FlowUpdate { .. } => {
                return Err(create_protocol_error(
                    "a hub sent a frame type that only clients send",
                ));
            }
        }
        Ok(())
    }

    fn handle_broker_change(&mut self, outbox: &mut Outbox) {
        self.catalog_sync.send_changes(&self.broker, outbox);
        if self.registration.has_catalog() {
            let topics = self.broker.topics().list();
            self.reconcile_handoff_sources(&topics, outbox);
            if self.broker.node().ordinal() != Some(self.registration.link().hub)
                && !self.registration.is_unreplicated_store()
            {
                self.reconcile_subscriptions(&topics, outbox);
            }
        }
    }

    fn catalog_sync(&mut self) -> &mut CatalogSync {
        &mut self.catalog_sync
    }

    fn handle_tick(&mut self, outbox: &mut Outbox) {
        if std::mem::take(&mut self.needs_resubscribe) {
            self.handle_broker_change(outbox);
        }
        if self.registration.has_catalog()
            && self.broker.node().is_sidecar()
            && !self.registration.is_unreplicated_store()
        {
            for (name, (topic, _)) in &self.handoff_sources {
                if let Some(totals) = topic.take_unreported_totals() {
                    outbox.send(PeerFrame::Totals { topic: name, totals }.encode());
                }
            }
        }
    }
}

impl Drop for PeerClient<'_> {
    fn drop(&mut self) {
        // First, so that no direct delivery begins for them.
        self.subscriptions.clear();
        self.set_topic_priorities(None);
    }
}

impl PeerClient<'_> {
    fn set_topic_priorities(&self, priority: Option<LinkPriority>) {
        let link = self.registration.link();
        for (topic, _) in self.handoff_sources.values() {
            topic.with_topic(|topic, now| topic.set_link_priority(link, priority, now));
        }
    }

    fn handle_catalog_delta(&mut self, delta: CatalogDelta, outbox: &mut Outbox) {
        if delta.update.is_partial {
            return self.broker.catalog().merge(delta.update);
        }
        let is_first = !self.registration.has_catalog();
        self.registration.apply_catalog_update(delta.update, delta.ephemeral_channels);
        if is_first {
            if self.registration.is_unreplicated_store() {
                tracing::warn!("no shard commits; handing off to a hub's unreplicated store");
            } else {
                tracing::info!(hub = self.registration.link().hub, "linked to a hub");
            }
            self.handle_broker_change(outbox);
        }
    }

    /// Acknowledges the stream's batches up to `sequence`, and applies a rejection of the rest.
    fn handle_handoff_reply(
        &mut self,
        topic_name: &str,
        stream_id: u64,
        sequence: u64,
        rejection: Option<RejectReason>,
    ) {
        let Some((topic, _)) = self.handoff_sources.get(topic_name) else { return };
        let link = self.registration.link();
        topic.handle_handoff_ack(link, stream_id, sequence);
        let Some(reason) = rejection else { return topic.record_handoff_reply(None) };
        let is_current_stream =
            topic.with_topic(|topic, now| topic.handle_handoff_rejection(link, stream_id, now));
        if is_current_stream != Some(true) {
            return;
        }
        topic.record_handoff_reply(Some(reason.clone()));
        if self.rejection_log_filter.should_log(&reason) {
            let (hub, reason) = (link.hub, reason.to_string());
            tracing::warn!(hub, topic = topic_name, reason, "a hub rejected a handoff");
        }
    }

    /// Adds a handoff source for each new topic, and removes those of deleted topics.
    fn reconcile_handoff_sources(&mut self, topics: &[Arc<TopicHandle>], outbox: &mut Outbox) {
        self.handoff_sources.retain(|_, (topic, _)| topic.with_topic(|_, _| ()).is_some());
        for topic in topics {
            if self.handoff_sources.contains_key(topic.name()) {
                continue;
            }
            let (polled_topic, link) = (topic.clone(), self.registration.link());
            topic.with_topic(|topic, now| topic.set_link_priority(link, Some(self.priority), now));
            let sends_options = self.link_version >= HANDOFF_OPTIONS_VERSION;
            let frames = poll_fn(move |cx| {
                let mut poll = None;
                let header = PeerFrame::Handoff { topic: polled_topic.name() };
                let frame = header.encode_with_payload(|buffer| {
                    poll = polled_topic
                        .with_topic(|topic, now| topic.poll_handoff(link, buffer, cx.waker(), now));
                    if sends_options && let Some(Poll::Ready(options)) = &poll {
                        nsq_peer::encode(buffer, options);
                    }
                });
                poll.map_or(Poll::Ready(None), |poll| poll.map(|_| Some(frame)))
            });
            let source = outbox.add_source(frames);
            self.handoff_sources.insert(topic.name().to_owned(), (topic.clone(), source));
        }
    }

    /// Subscribes at the hub to exactly the channels that have local consumers.
    fn reconcile_subscriptions(&mut self, topics: &[Arc<TopicHandle>], outbox: &mut Outbox) {
        let mut desired_channels = BTreeMap::new();
        for handle in topics {
            handle.with_topic(|topic, _| {
                desired_channels.extend(topic.iter_channels_with_clients().map(
                    |(name, created)| {
                        (CatalogKey::for_channel(handle.name(), name), (handle, created))
                    },
                ));
            });
        }
        self.subscriptions.retain(|_, subscription| {
            let is_desired = subscription.is_active()
                && desired_channels.remove(subscription.channel()).is_some();
            if !is_desired {
                subscription.send_unsubscribe(outbox);
            }
            is_desired
        });
        for (channel, (topic, creation_time)) in desired_channels {
            self.last_subscription_id += 1;
            let id = self.last_subscription_id;
            let subscription = RemoteSubscription::open(
                id,
                topic,
                channel,
                creation_time,
                self.registration.link(),
                self.link_version,
                outbox,
            );
            self.subscriptions.extend(subscription.map(|subscription| (id, subscription)));
        }
    }
}
