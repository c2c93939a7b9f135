//! Assertions about the order, uniqueness and timing of deliveries.

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, SystemTime};

use crate::Delivery;

/// Asserts that no message is delivered twice.
#[track_caller]
pub fn assert_no_duplicates(channel: &str, deliveries: &[Delivery]) {
    let mut bodies = HashSet::new();
    let duplicates: Vec<_> = (deliveries.iter().filter(|delivery| !bodies.insert(&delivery.body)))
        .map(|Delivery { body, attempts, received, .. }| {
            let time = humantime::format_rfc3339_millis(*received);
            format!("{} {} (attempt {attempts}, at {time})", body.producer, body.number)
        })
        .collect();
    assert!(duplicates.is_empty(), "channel {channel} has duplicates: {duplicates:#?}");
}

/// Asserts that each producer's messages, numbered from 0 without gaps, are delivered in order.
///
/// A failover may rewind the sequence. A deposed leader may also have one message in a socket
/// buffer, which arrives amid its successor's. Two concurrent leaders would interleave more than
/// `max_stale_count` such messages.
#[track_caller]
pub fn assert_in_order(deliveries: &[Delivery], max_stale_count: usize) {
    let mut sequences = BTreeMap::<_, Vec<_>>::new();
    for Delivery { body, .. } in deliveries {
        sequences.entry(&body.producer).or_default().push(body.number);
    }
    for (producer, numbers) in sequences {
        let runs: Vec<_> = (numbers.chunk_by(|previous, next| previous + 1 == *next))
            .map(|run| run[0]..run[run.len() - 1] + 1)
            .collect();
        let mut next_new_number = 0;
        for run in &runs {
            assert!(
                run.start <= next_new_number,
                "{producer}: {} was delivered before {next_new_number}: {runs:?}",
                run.start
            );
            next_new_number = next_new_number.max(run.end);
        }
        let stale_count = runs.windows(2).filter(|pair| pair[1].start > pair[0].end).count();
        assert!(
            stale_count <= max_stale_count,
            "{producer}: {stale_count} stale runs are interleaved, above {max_stale_count}: {runs:?}"
        );
    }
}

/// Asserts that from `start_time` until now, no interval between `event_times` exceeds `max_pause`.
#[track_caller]
pub fn assert_max_pause(
    description: &str,
    event_times: impl Iterator<Item = SystemTime>,
    start_time: SystemTime,
    max_pause: Duration,
) {
    let mut times: Vec<_> = event_times.filter(|time| *time > start_time).collect();
    times.extend([start_time, SystemTime::now()]);
    times.sort();
    let pauses = times.windows(2).map(|pair| (pair[1].duration_since(pair[0]).unwrap(), pair[0]));
    let (pause, time) = pauses.max().unwrap();
    let report = format!(
        "the longest pause of {description} was {pause:.2?}, from {}",
        humantime::format_rfc3339_millis(time)
    );
    println!("{report}");
    assert!(pause <= max_pause, "{report}; the limit is {max_pause:?}");
}
