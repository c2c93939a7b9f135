//! Measures message rates.

use std::time::Duration;

use nsq_load::Generator;

use super::{
    ClientReport, measure_servers, measure_steady_state, time_in_process, wait_for_message_count,
};
use crate::fixture::Fixture;
use crate::load::DELAY;
use crate::measurement::Measurements;

/// Measures sustained throughput for `duration`.
pub fn measure_rate(fixture: &Fixture, duration: Duration) -> Measurements {
    let mut generator = fixture.create_generator();
    fixture.add_consumers(&mut generator);
    // Create the topics before timing starts, because a separate load measures that.
    if fixture.load().topics > 1 {
        generator.run_to_completion(fixture.load().workload.method.batch_size() as u64).unwrap();
    }
    let measurements = measure_steady_state(&mut generator, &fixture.pids(), duration);
    let has_consumers = fixture.load().workload.channels > 0;
    wait_for_message_count(fixture, if has_consumers { 0 } else { generator.acknowledged_count() });
    measurements
}

/// Queues messages in a channel that has no consumer.
pub fn fill_backlog(fixture: &Fixture, backlog: u64) -> Generator {
    drop(fixture.subscribe(0, 0, 0));
    let mut generator = fixture.create_generator();
    generator.run_to_completion(backlog).unwrap();
    wait_for_message_count(fixture, backlog);
    generator
}

/// Measures the delivery of `backlog` queued messages.
pub fn measure_drain(fixture: &Fixture, backlog: u64) -> Measurements {
    measure_delivery(fixture, fill_backlog(fixture, backlog), backlog, Duration::ZERO)
}

/// Measures the publishing and delivery of `count` deferred messages.
pub fn measure_deferred(fixture: &Fixture, count: u64) -> Measurements {
    measure_delivery(fixture, fixture.create_generator(), count, DELAY)
}

/// Measures the delivery of `total` messages, excluding the `delay` for which they are deferred.
fn measure_delivery(
    fixture: &Fixture,
    mut generator: Generator,
    total: u64,
    delay: Duration,
) -> Measurements {
    let measurements = measure_servers(&fixture.pids(), || {
        let work = time_in_process(|| {
            fixture.add_consumers(&mut generator);
            // A broker may hold the last few back until its output buffer times out.
            generator
                .run(total, |generator| generator.delivered_count() >= total - total / 1000)
                .unwrap();
            generator.delivered_count()
        });
        ClientReport {
            time: work
                .time
                .checked_sub(delay)
                .expect("deferred messages arrived before their delay elapsed"),
            ..work
        }
    });
    generator.run_to_completion(total).unwrap();
    wait_for_message_count(fixture, 0);
    measurements
}
