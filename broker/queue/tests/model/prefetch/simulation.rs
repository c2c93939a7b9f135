//! A sidecar with one client at RDY 1, and links with a delay to several hubs.

use std::task::Waker;

use nsq_peer::{Credit, FlowUpdate, Outcome, PrefetchedBatch};
use nsq_queue::{ConsumerKey, ConsumerKind, HandoffTarget, MILLISECOND, Nanos, Route, Routing};
use serde_json::json;

use crate::fixture::{CHANNEL, Fixture, Message};
use crate::link::Link;

/// The resolution of the clock, and the shortest delay of a link.
pub const TICK: Nanos = MILLISECOND / 4;

pub struct Simulation {
    pub sidecar: Fixture,
    pub links: Vec<Link>,
    /// How long the sidecar's client takes for each message that it receives from now on.
    pub handler_duration: Nanos,
    /// What the sidecar's client has received.
    pub received: Vec<Message>,
    /// The time from publish to delivery of each message, at any consumer.
    pub latencies: Vec<Nanos>,
    link_delays: Vec<Nanos>,
    client: ConsumerKey,
    finish_time: Option<Nanos>,
    /// Another sidecar's subscription at each hub.
    idle_downstreams: Vec<ConsumerKey>,
}

impl Simulation {
    /// Creates one hub for each of `link_delays`, which apply in each direction.
    pub fn new(seed: u64, route: Route, link_delays: &[Nanos], handler_duration: Nanos) -> Self {
        let create_broker = |seed, routing| {
            let mut broker = Fixture::new(seed, json!({}), json!({}));
            broker.desired.routing = routing;
            broker.reconcile();
            broker
        };
        let cursor_target =
            if route == Route::Direct { HandoffTarget::None } else { HandoffTarget::AnyOtherHub };
        let mut sidecar =
            create_broker(seed, Routing { route, cursor_target, ..Routing::default() });
        let links = Vec::from_iter((0..link_delays.len() as u32).map(|ordinal| {
            let routing = Routing { ordinal: Some(ordinal), ..Routing::default() };
            Link::new(&mut sidecar, create_broker(!seed - u64::from(ordinal), routing), true)
        }));
        Self {
            client: sidecar.subscribe(1),
            sidecar,
            links,
            handler_duration,
            received: Vec::new(),
            latencies: Vec::new(),
            link_delays: link_delays.to_vec(),
            finish_time: None,
            idle_downstreams: Vec::new(),
        }
    }

    /// Adds a second sidecar, whose client is always ready.
    pub fn add_idle_sidecar(&mut self) {
        for Link { hub, .. } in &mut self.links {
            let kind = ConsumerKind::Downstream { supports_isolation: true };
            let key = hub.topic.subscribe(CHANNEL, kind).unwrap();
            let credit = Credit { messages: u64::MAX, bytes: u64::MAX };
            hub.topic.handle_flow_update(key, FlowUpdate { settlements: vec![], credit }, hub.now);
            self.idle_downstreams.push(key);
        }
    }

    /// Advances every clock by `duration`, rounded up to a multiple of [`TICK`].
    pub fn run_for(&mut self, duration: Nanos) {
        for _ in 0..duration.div_ceil(TICK) {
            self.run_client();
            self.transfer_frames();
            self.run_idle_sidecar();
            self.sidecar.advance_clock(TICK);
            self.links.iter_mut().for_each(|link| link.hub.advance_clock(TICK));
        }
    }

    fn run_client(&mut self) {
        let now = self.sidecar.now;
        if self.finish_time.take_if(|time| *time <= now.monotonic).is_some() {
            self.sidecar.settle(self.client, self.received.last().unwrap(), Outcome::Finished);
        }
        for message in self.sidecar.receive(self.client) {
            self.finish_time = Some(now.monotonic + self.handler_duration);
            self.latencies.push(now.wall - message.timestamp);
            self.received.push(message);
        }
    }

    /// Each link transfers its frames at intervals of its delay, in alternating directions.
    fn transfer_frames(&mut self) {
        let now = self.sidecar.now.monotonic;
        for (link, delay) in self.links.iter_mut().zip(&self.link_delays) {
            link.poll_frames(&mut self.sidecar);
            match now % (2 * delay) {
                0 => while link.transfer_to_hub() {},
                phase if phase == *delay => while link.transfer_to_sidecar(&mut self.sidecar) {},
                _ => {}
            }
        }
    }

    fn run_idle_sidecar(&mut self) {
        for (Link { hub, .. }, key) in self.links.iter_mut().zip(&self.idle_downstreams) {
            let mut output = Vec::new();
            let _ = hub.topic.poll_output(*key, &mut output, Waker::noop(), hub.now);
            for PrefetchedBatch { messages, .. } in
                PrefetchedBatch::decode_all(&output, true).unwrap()
            {
                let latency = hub.now.wall - messages.timestamp;
                self.latencies.extend(std::iter::repeat_n(latency, messages.count.into()));
            }
        }
    }
}
