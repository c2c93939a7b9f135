//! A sidecar's own consumers: delivery before a hub's acknowledgement, and FINs after SIGTERM.

use std::thread::sleep;
use std::time::Duration;

use nsq_broker_tests::{Broker, Client, Cluster, Message, wire};
use nsq_net::Role;
use nsq_settings::Acks;
use rustix::process::Signal;

use crate::support::*;

/// Longer than the time for which a sidecar waits for the FIN of a message that no hub has.
const SLOW_HANDLER_DURATION: Duration = SECOND;

/// Starts a hub, a sidecar, and a consumer of that sidecar, which has subscribed at the hub.
fn start_consuming_sidecar(acks: Acks, drain_flag: &str) -> (Cluster, Broker, Client) {
    let nsqd = create_nsqd().with_flag(drain_flag);
    let cluster = Cluster::start(nsqd, 1, "t", &["local", "remote"], acks);
    let (hub, sidecar) = (&cluster.hubs[0], cluster.start_linked_sidecar("pod"));
    let mut consumer = sidecar.connect().subscribe("t", "local", 10);
    publish_each(hub, "t", &["prefetched"]);
    consumer.consume(1);
    hub.wait_until_finished("t", "local");
    assert_delivers(hub, "t", "remote", &["prefetched"]);
    (cluster, sidecar, consumer)
}

#[test]
fn sidecar_delivers_before_the_hub_acknowledges() {
    for acks in [Acks::Hub, Acks::Replicated] {
        let (cluster, sidecar, mut consumer) = start_consuming_sidecar(acks, LONG_DRAIN_TIMEOUT);
        let (hub, mut producer) = (&cluster.hubs[0], sidecar.connect());
        hub.send_signal(Signal::STOP);
        producer.send(wire::encode_command("PUB t", "x"));
        let message = consumer.read_message();
        assert!(producer.read_frame_with_timeout(SECOND / 10).is_err(), "OK without a hub");
        hub.send_signal(Signal::CONT);
        assert_eq!(producer.read_frame().unwrap().summary(), "OK");

        consumer.requeue(&message, Duration::ZERO);
        assert_eq!(consumer.consume(1), [Message { attempts: 2, ..message }]);
        hub.wait_until_finished("t", "local");
        assert_eq!(consumer.round_trip(), []);
    }
}

#[test]
fn every_channel_gets_each_message_once() {
    let (cluster, sidecar, mut consumer) = start_consuming_sidecar(Acks::Hub, LONG_DRAIN_TIMEOUT);
    let (hub, bodies) = (&cluster.hubs[0], generate_bodies(300));
    let messages = std::thread::scope(|scope| {
        let consuming = scope.spawn(|| consumer.consume(bodies.len()));
        publish_each(&sidecar, "t", &bodies[..50]);
        let mut producer = sidecar.connect();
        bodies[50..].chunks(25).for_each(|chunk| producer.publish_batch("t", chunk));
        consuming.join().unwrap()
    });
    assert_eq!(collect_sorted_bodies(&messages), bodies);
    assert!(messages.iter().all(|message| message.attempts == 1));
    hub.wait_until_finished("t", "local");
    assert_eq!(consumer.round_trip(), []);
    assert_delivers(hub, "t", "remote", &bodies);
}

#[test]
fn message_in_flight_survives_the_loss_of_its_sidecar() {
    let (cluster, sidecar, mut consumer) = start_consuming_sidecar(Acks::Hub, LONG_DRAIN_TIMEOUT);
    publish_each(&sidecar, "t", &["x"]);
    let message = consumer.read_message();
    drop(sidecar);
    assert_eq!(assert_delivers(&cluster.hubs[0], "t", "local", &["x"]), [message]);
}

#[test]
fn sidecar_forwards_a_slow_fin_after_sigterm_and_then_exits() {
    for acks in [Acks::Hub, Acks::Local] {
        let (cluster, mut sidecar, mut consumer) =
            start_consuming_sidecar(acks, "--drain-timeout=1h");
        publish_each(&sidecar, "t", &["x"]);
        let message = consumer.read_message();
        sidecar.send_signal(Signal::TERM);
        cluster.wait_for_report(&sidecar, Role::Sidecar, |report| report.is_draining);
        sleep(SLOW_HANDLER_DURATION);
        assert_eq!(consumer.round_trip(), []);

        consumer.finish(&message);
        assert_eq!(sidecar.wait_for_exit().code(), Some(0));
        cluster.hubs[0].wait_until_finished("t", "local");
    }
}

#[test]
fn drain_timeout_returns_unfinished_messages_to_the_hub() {
    let (cluster, mut sidecar, mut consumer) =
        start_consuming_sidecar(Acks::Hub, "--drain-timeout=50ms");
    publish_each(&sidecar, "t", &["x"]);
    let message = consumer.read_message();
    sidecar.terminate();
    assert_eq!(assert_delivers(&cluster.hubs[0], "t", "local", &["x"]), [message]);
}
