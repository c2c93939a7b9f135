//! A sidecar that delivers messages while it hands them off.

mod simulation;

use nsq_peer::Outcome;
use nsq_queue::{
    AcceptedSenders, ConsumerKey, DesiredChannel, HandoffTarget, MILLISECOND, Route, Routing,
    SECOND,
};
use serde_json::json;

use crate::fixture::Fixture;
use crate::link::Link;

const SECOND_CHANNEL: &str = "audit";

fn create_broker(seed: u64, routing: Routing) -> Fixture {
    let mut fixture = Fixture::new(seed, json!({}), json!({}));
    let channel = DesiredChannel { name: SECOND_CHANNEL.to_owned(), ..DesiredChannel::default() };
    fixture.desired.channels.push(channel);
    fixture.desired.routing = routing;
    fixture.reconcile();
    fixture
}

/// Creates a sidecar with links to two hubs.
fn create_cluster(seed: u64, supports_direct_delivery: bool) -> (Fixture, [Link; 2]) {
    let routing = Routing {
        route: Route::DirectWithHandoff,
        cursor_target: HandoffTarget::AnyOtherHub,
        ..Routing::default()
    };
    let mut sidecar = create_broker(seed, routing);
    let links = [0, 1].map(|ordinal| {
        let hub = create_broker(!seed, Routing { ordinal: Some(ordinal), ..Routing::default() });
        Link::new(&mut sidecar, hub, supports_direct_delivery)
    });
    (sidecar, links)
}

fn set_rejecting(hub: &mut Fixture, is_rejecting: bool) {
    hub.desired.routing.accepted_senders =
        if is_rejecting { AcceptedSenders::None } else { AcceptedSenders::All };
    hub.reconcile();
}

fn is_acknowledged(sidecar: &Fixture) -> bool {
    sidecar.topic.find_handed_off_position() == sidecar.topic.log_end()
}

#[test]
fn delivery_precedes_the_handoff_and_the_body_crosses_the_link_once() {
    let (mut sidecar, [mut link, _]) = create_cluster(1, true);
    let consumer = sidecar.subscribe(1);
    sidecar.publish(["x".repeat(1000)], 0);
    let [message] = sidecar.receive(consumer).try_into().unwrap();
    assert!(!is_acknowledged(&sidecar));

    link.exchange_frames(&mut sidecar);
    assert!(is_acknowledged(&sidecar));
    assert!((1000..2000).contains(&link.transferred_bytes), "{}", link.transferred_bytes);
    let collect_counts = |hub: &Fixture| -> Vec<_> {
        let channels = hub.topic.collect_stats().channels;
        channels.iter().map(|channel| (channel.depth, channel.in_flight)).collect()
    };
    assert_eq!(collect_counts(&link.hub), [(1, 0), (0, 1)]);

    sidecar.settle(consumer, &message, Outcome::Finished);
    link.exchange_frames(&mut sidecar);
    assert_eq!(collect_counts(&link.hub), [(1, 0), (0, 0)]);
}

/// Makes a consumer with RDY 5 fast, and then publishes ten messages of 1,000 bytes for it.
fn publish_to_fast_consumer(sidecar: &mut Fixture, link: &mut Link) -> ConsumerKey {
    let consumer = sidecar.subscribe(5);
    for _ in 0..100 {
        sidecar.publish((0..5).map(|number| number.to_string()), 0);
        link.exchange_frames(sidecar);
        assert_eq!(sidecar.consume(consumer).len(), 5);
    }
    link.exchange_frames(sidecar);
    link.transferred_bytes = 0;
    (0..2).for_each(|_| sidecar.publish(vec!["x".repeat(1000); 5], 0));
    consumer
}

#[test]
fn bodies_for_a_full_but_fast_consumer_cross_the_link_once() {
    let (mut sidecar, [mut link, _]) = create_cluster(1, true);
    let consumer = publish_to_fast_consumer(&mut sidecar, &mut link);
    link.exchange_frames(&mut sidecar);
    for expected_count in [10, 0] {
        assert_eq!(sidecar.consume(consumer).len(), expected_count);
        link.exchange_frames(&mut sidecar);
    }
    assert!((10_000..11_000).contains(&link.transferred_bytes), "{}", link.transferred_bytes);
    assert_eq!(link.hub.topic.count_in_flight(), 0);
}

#[test]
fn locally_prefetched_messages_go_to_the_hub_if_the_consumer_stops() {
    for is_acknowledged in [false, true] {
        let (mut sidecar, [mut link, _]) = create_cluster(1, true);
        let consumer = publish_to_fast_consumer(&mut sidecar, &mut link);
        let hub_consumer = link.hub.subscribe(10);
        link.poll_frames(&mut sidecar);
        if is_acknowledged {
            link.exchange_frames(&mut sidecar);
        }
        sidecar.topic.set_ready_count(consumer, 0, sidecar.now);
        link.exchange_frames(&mut sidecar);
        let attempts = link.hub.receive(hub_consumer).into_iter().map(|message| message.attempts);
        assert_eq!(Vec::from_iter(attempts), [1; 5]);
        assert_eq!(sidecar.receive(consumer).len(), 5);
    }
}

#[test]
fn handoff_is_idle_once_a_message_that_no_link_took_is_finished() {
    let (mut sidecar, _links) = create_cluster(1, true);
    let consumers = [sidecar.subscribe(1), sidecar.subscribe_to(SECOND_CHANNEL, 1)];
    sidecar.publish(["x".to_owned()], 0);
    for consumer in consumers {
        assert!(!sidecar.topic.is_handoff_idle(sidecar.now));
        assert_eq!(sidecar.consume(consumer).len(), 1);
    }
    assert!(sidecar.topic.is_handoff_idle(sidecar.now) && is_acknowledged(&sidecar));
}

#[test]
fn hub_without_direct_delivery_gets_every_message_first() {
    let (mut sidecar, [mut link, _]) = create_cluster(1, false);
    let consumer = sidecar.subscribe(1);
    sidecar.publish(["x".to_owned()], 0);
    assert!(sidecar.receive(consumer).is_empty());
    link.exchange_frames(&mut sidecar);
    assert!(is_acknowledged(&sidecar));
    assert_eq!(sidecar.receive(consumer).len(), 1);
}

#[test]
fn batch_of_a_silent_hub_moves_to_a_busy_one_and_its_copy_is_released() {
    let (mut sidecar, [mut silent, mut busy]) = create_cluster(1, true);
    let consumer = sidecar.subscribe(1);
    sidecar.publish(["x".to_owned()], 0);
    let [message] = sidecar.receive(consumer).try_into().unwrap();
    silent.poll_frames(&mut sidecar);
    sidecar.advance_clock(4 * SECOND - 1);
    sidecar.publish(["y".to_owned()], 0);
    busy.poll_frames(&mut sidecar);
    sidecar.advance_clock(1);
    busy.poll_frames(&mut sidecar);
    while busy.transfer_to_hub() {}
    assert_eq!(busy.hub.topic.collect_stats().received, 2);

    sidecar.settle(consumer, &message, Outcome::Finished);
    sidecar.topic.set_ready_count(consumer, 0, sidecar.now);
    silent.exchange_frames(&mut sidecar);
    assert_eq!(silent.hub.topic.count_in_flight(), 0);
}

#[test]
fn message_waits_longer_for_a_busy_consumer_that_has_been_fast() {
    for (consumed_count, expected_wait) in [(0, 10 * MILLISECOND), (100, 100 * MILLISECOND)] {
        let (mut sidecar, [mut link, _]) = create_cluster(1, true);
        sidecar.desired.routing.route = Route::DirectFor(10 * MILLISECOND);
        sidecar.reconcile();
        let (consumer, hub_consumer) = (sidecar.subscribe(1), link.hub.subscribe(1));
        sidecar.publish((0..consumed_count).map(|number| number.to_string()), 0);
        while !sidecar.consume(consumer).is_empty() {}
        sidecar.publish(["in flight", "waiting"].map(str::to_owned), 0);

        let mut wait = 0;
        while link.hub.receive(hub_consumer).is_empty() && wait < SECOND {
            wait += MILLISECOND;
            sidecar.advance_clock(MILLISECOND);
            link.exchange_frames(&mut sidecar);
        }
        // The recent rate covers 50 to 100 ms.
        assert!((expected_wait / 2..=expected_wait).contains(&wait), "waited {wait} ns");
    }
}

#[test]
fn shutdown_hands_off_messages_in_flight_and_forwards_their_fins() {
    let (mut sidecar, [mut link, _]) = create_cluster(1, true);
    sidecar.desired.routing.route = Route::DirectFor(SECOND);
    sidecar.reconcile();
    let consumer = sidecar.subscribe(1);
    sidecar.publish(["x".to_owned()], 0);
    let [message] = sidecar.receive(consumer).try_into().unwrap();
    link.exchange_frames(&mut sidecar);
    assert_eq!((sidecar.topic.count_unfinished(), sidecar.topic.has_hub_deliveries()), (1, false));

    sidecar.desired.routing.route = Route::Shutdown;
    sidecar.reconcile();
    link.exchange_frames(&mut sidecar);
    sidecar.topic.requeue_local_deliveries(sidecar.now);
    assert_eq!((sidecar.topic.count_unfinished(), sidecar.topic.has_hub_deliveries()), (0, true));

    sidecar.settle(consumer, &message, Outcome::Finished);
    link.exchange_frames(&mut sidecar);
    assert!(!sidecar.topic.has_hub_deliveries());
    let hub_consumer = link.hub.subscribe(1);
    assert_eq!((link.hub.receive(hub_consumer).len(), link.hub.topic.count_in_flight()), (0, 0));
}

#[test]
fn direct_deliveries_do_not_starve_a_suspect() {
    let (mut sidecar, [mut link, _]) = create_cluster(1, true);
    link.hub.publish(["suspect".to_owned()], 0);
    for _ in 0..2 {
        let crashing_consumer = link.hub.subscribe(1);
        assert_eq!(link.hub.receive(crashing_consumer).len(), 1);
        link.hub.topic.unsubscribe(crashing_consumer, link.hub.now);
    }
    sidecar.subscribe(1);
    sidecar.publish(["in flight".to_owned()], 0);
    let idle_consumer = sidecar.subscribe(1);
    link.exchange_frames(&mut sidecar);
    let [message] = sidecar.receive(idle_consumer).try_into().unwrap();
    assert_eq!(message.body, b"suspect");
}
