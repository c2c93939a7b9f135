//! Measures a broker's memory use.

use std::thread::sleep;
use std::time::Duration;

use super::{MIB, wait_for_message_count};
use crate::fixture::Fixture;
use crate::measurement::{Measurements, Metric};

/// The time allowed for a broker's background work before its memory is read.
const BACKGROUND_WORK_DELAY: Duration = Duration::from_secs(1);

/// Measures resident memory with only idle consumers connected.
pub fn measure_idle(fixture: &Fixture) -> Measurements {
    let consumers = 0..fixture.load().workload.channels * fixture.load().consumers;
    let _consumers =
        Vec::from_iter(consumers.map(|_| fixture.subscribe(0, 0, fixture.load().ready)));
    sleep(BACKGROUND_WORK_DELAY);
    let usage = fixture.broker().measure_usage();
    [(Metric::Private, usage.private_bytes), (Metric::Resident, usage.resident_bytes)]
        .map(|(metric, bytes)| (metric, bytes as f64 / MIB))
        .into()
}

/// Measures peak memory while `messages` are published to a consumer that never reads.
pub fn measure_stalled(fixture: &Fixture, messages: u64) -> Measurements {
    let _never_read = fixture.subscribe(0, 0, fixture.load().ready);
    fixture.create_generator().run_to_completion(messages).unwrap();
    sleep(BACKGROUND_WORK_DELAY);
    wait_for_message_count(fixture, messages);
    [(Metric::Peak, fixture.broker().measure_usage().peak_resident_bytes as f64 / MIB)].into()
}
