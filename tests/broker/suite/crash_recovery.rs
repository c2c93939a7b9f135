//! SIGKILL at random times under load. Set `NSQD_SEED` to vary the traffic and the timing.

use std::sync::Mutex;
use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use nsq_broker_tests::Cluster;
use nsq_settings::Acks;

use crate::delivery_verifier::inject_fault_under_load;
use crate::support::*;

fn create_seeded_rng() -> Rng {
    Rng::with_seed(
        std::env::var("NSQD_SEED")
            .map_or(1, |seed| seed.parse().expect("NSQD_SEED must be an integer")),
    )
}

/// Kills a broker 40 times under load, and asserts that no acknowledged message is lost. The
/// channel `busy` is consumed throughout, and the others only at the end.
fn assert_sigkill_loses_nothing(channels: &[&'static str]) {
    let (mut random, verifier) = (create_seeded_rng(), Mutex::default());
    let mut broker = create_nsqd().with_flag(SMALL_SEGMENTS).start();
    channels.iter().for_each(|channel| broker.create_channel("t", channel));
    for _ in 0..40 {
        inject_fault_under_load(&verifier, &mut random, &mut [&mut broker], |brokers| {
            brokers[0].kill()
        });
        if random.u8(..4) == 0 {
            // The next SIGKILL can interrupt the recovery from this one.
            broker.respawn();
            sleep(Duration::from_micros(random.u64(..20_000)));
        }
        broker.restart();
    }
    for channel in channels {
        verifier.lock().unwrap().drain_and_verify(channel, &broker, &[&broker]);
    }
    assert_no_quarantined_files(&broker);
}

#[test]
fn no_acknowledged_message_is_lost_while_segments_are_freed() {
    assert_sigkill_loses_nothing(&["busy"]);
}

#[test]
fn no_acknowledged_message_is_lost_from_a_backlog() {
    assert_sigkill_loses_nothing(&["busy", "backlog"]);
}

#[test]
fn no_acknowledged_message_is_lost_between_sidecars_and_hubs() {
    assert_cluster_loses_nothing(Acks::Local, 15);
}

#[test]
fn no_acknowledged_message_is_lost_between_sidecars_and_hubs_with_acks_hub() {
    // A round takes longer, since each publish waits for a commit.
    assert_cluster_loses_nothing(Acks::Hub, 7);
}

/// Restarts hubs and sidecars, and replaces sidecars, under load.
fn assert_cluster_loses_nothing(acks: Acks, round_count: u32) {
    let (mut random, verifier) = (create_seeded_rng(), Mutex::default());
    let channels = ["busy", "backlog"];
    let nsqd = create_nsqd()
        .with_flag(SMALL_SEGMENTS)
        .with_flag(LONG_DRAIN_TIMEOUT)
        .with_flag("--handoff-after=20ms");
    let mut cluster = Cluster::start(nsqd, 2, "t", &channels, acks);
    let mut sidecar = cluster.start_sidecar("pod-0");
    for round in 1..=round_count {
        let [first_hub, second_hub] = &mut cluster.hubs[..] else { unreachable!() };
        let target_index = random.usize(..4);
        let brokers = &mut [&mut sidecar, first_hub, second_hub];
        inject_fault_under_load(&verifier, &mut random, brokers, |brokers| {
            match brokers.get_mut(target_index) {
                Some(broker) => broker.restart(),
                None => brokers[0].terminate(),
            }
        });
        if target_index == 3 {
            // A terminated pod loses its disk, so the replacement starts empty.
            sidecar = cluster.start_sidecar(&format!("pod-{round}"));
        }
    }
    sidecar.terminate();
    for channel in channels {
        let hubs: Vec<_> = cluster.hubs.iter().collect();
        verifier.lock().unwrap().drain_and_verify(channel, hubs[0], &hubs);
    }
}
