//! Latency, fairness and throughput of prefetch, on a virtual clock.

mod simulation;

use nsq_queue::{MILLISECOND, Nanos, Route, SECOND};
use serde_json::json;

use crate::fixture::Fixture;
use crate::for_each_seed;
use simulation::{Simulation, TICK};

const HANDOFF_AGE: Nanos = 10 * MILLISECOND;

fn publish_backlog(broker: &mut Fixture, source: usize, count: usize) {
    broker.publish(std::iter::repeat_n(json!({ "source": source }).to_string(), count), 0);
}

/// Publishes at random intervals beside a slow client. Returns the sorted latencies.
fn measure_latencies(seed: u64, route: Route, handler_duration: Nanos) -> Vec<Nanos> {
    const MESSAGE_COUNT: usize = 200;
    let mut simulation = Simulation::new(seed, route, &[TICK; 2], handler_duration);
    simulation.add_idle_sidecar();
    simulation.run_for(MILLISECOND);
    for _ in 0..MESSAGE_COUNT {
        publish_backlog(&mut simulation.sidecar, 0, 1);
        let interval = simulation.sidecar.rng.u64(1..10 * MILLISECOND);
        simulation.run_for(interval);
    }
    simulation.run_for(200 * MILLISECOND);
    assert!(simulation.received.len() > 1);
    assert_eq!(simulation.latencies.len(), MESSAGE_COUNT);
    simulation.latencies.sort_unstable();
    simulation.latencies
}

#[test]
fn no_message_waits_for_a_slow_client_while_another_is_ready() {
    for_each_seed(3, |seed| {
        for handler_duration in [25 * MILLISECOND, 300 * MILLISECOND] {
            let latencies = measure_latencies(seed, Route::DirectWithHandoff, handler_duration);
            // A handoff, and at most one round trip to the busy sidecar.
            assert!(latencies.iter().all(|latency| *latency <= 6 * TICK), "{latencies:?}");
        }
    });
}

#[test]
fn message_is_handed_off_early_once_the_local_client_has_been_busy_for_the_handoff_age() {
    for_each_seed(3, |seed| {
        let latencies = measure_latencies(seed, Route::DirectFor(HANDOFF_AGE), 300 * MILLISECOND);
        // Handoffs are 4 ms apart.
        assert!(latencies[latencies.len() * 9 / 10] <= 5 * MILLISECOND, "{latencies:?}");
        assert!(latencies.iter().all(|latency| *latency <= 2 * HANDOFF_AGE), "{latencies:?}");
    });
}

#[test]
fn slow_client_starves_neither_a_distant_hub_nor_the_local_backlog() {
    let link_delays = [TICK, MILLISECOND, 8 * MILLISECOND];
    for (handler_duration, local_count) in
        [(20 * MILLISECOND, 0), (20 * MILLISECOND, 1000), (150 * MILLISECOND, 1000)]
    {
        let mut simulation = Simulation::new(1, Route::Direct, &link_delays, handler_duration);
        let hubs = simulation.links.iter_mut().map(|link| &mut link.hub);
        (1..).zip(hubs).for_each(|(source, hub)| publish_backlog(hub, source, 1000));
        (0..local_count / 100).for_each(|_| publish_backlog(&mut simulation.sidecar, 0, 100));
        while simulation.received.len() < 40 {
            simulation.run_for(handler_duration);
        }
        let sources = simulation.received.iter().map(|message| message.get_number("source"));
        let sources = Vec::from_iter(sources);
        for source in u64::from(local_count == 0)..=3 {
            let count = sources.iter().filter(|other| **other == source).count();
            assert!(count >= 3, "source {source} in {sources:?}");
        }
        assert!(simulation.received.iter().all(|message| message.attempts == 1));
    }
}

#[test]
fn fast_client_does_not_wait_for_the_round_trip() {
    let handler_duration = 4 * MILLISECOND;
    let mut simulation = Simulation::new(1, Route::ThroughHub, &[MILLISECOND], handler_duration);
    publish_backlog(&mut simulation.links[0].hub, 0, 1000);
    simulation.run_for(200 * MILLISECOND);
    let old_count = simulation.received.len();
    simulation.run_for(SECOND);
    assert_eq!((simulation.received.len() - old_count) as u64, SECOND / handler_duration);
    assert!(simulation.received.is_sorted_by_key(|message| message.id));
}

#[test]
fn fast_client_that_stalls_loses_its_prefetched_messages_and_its_credit() {
    let mut simulation = Simulation::new(1, Route::ThroughHub, &[TICK], MILLISECOND);
    publish_backlog(&mut simulation.links[0].hub, 0, 1000);
    simulation.run_for(200 * MILLISECOND);
    simulation.handler_duration = SECOND;
    simulation.run_for(5 * MILLISECOND);
    assert_eq!(simulation.links[0].hub.topic.count_in_flight(), 2);
    simulation.run_for(7 * MILLISECOND);
    assert_eq!(simulation.links[0].hub.topic.count_in_flight(), 1);
}
