//! Deduplication by key within a time window.

use std::collections::{BTreeMap, BTreeSet};

use nsq_queue::{MILLISECOND, Nanos, SECOND};
use serde_json::json;

use crate::fixture::Fixture;
use crate::for_each_seed;

const WINDOW: Nanos = 5 * SECOND;

#[test]
fn only_the_first_message_per_key_and_window_is_delivered() {
    for_each_seed(40, |seed| {
        let mut fixture = Fixture::new(
            seed,
            json!({ "deduplicate": { "key": "/k", "window": "5s" } }),
            json!({}),
        );
        let (mut first_seen, mut expected) = (BTreeMap::<u64, Nanos>::new(), BTreeSet::new());
        let (mut key, mut actual, mut number) = (fixture.subscribe(100), BTreeSet::new(), 0u64);
        for _ in 0..300 {
            match fixture.rng.u8(..10) {
                0..6 => {
                    let mut bodies = Vec::new();
                    for _ in 0..fixture.rng.u8(1..30) {
                        let key = Some(fixture.rng.u64(..500)).filter(|key| *key > 10);
                        first_seen.retain(|_, time| *time + WINDOW >= fixture.now.monotonic);
                        if key.is_none_or(|key| !first_seen.contains_key(&key)) {
                            first_seen.extend(key.map(|key| (key, fixture.now.monotonic)));
                            expected.insert(number);
                        }
                        bodies.push(json!({ "k": key, "n": number }).to_string());
                        number += 1;
                    }
                    fixture.publish(bodies, 0);
                }
                6..9 => {
                    let duration = fixture.rng.u64(..700 * MILLISECOND);
                    fixture.advance_clock(duration);
                }
                _ => {
                    fixture.restart();
                    key = fixture.subscribe(100);
                }
            }
            actual.extend(fixture.consume(key).iter().map(|message| message.get_number("n")));
            assert_eq!(actual.symmetric_difference(&expected).collect::<Vec<_>>(), [&0; 0]);
        }
        assert!(actual.len() < number as usize, "the run published no duplicates");
        fixture.advance_clock(WINDOW);
        fixture.assert_drained_and_compacted();
        assert_eq!(fixture.topic.collect_stats().dedup_key_count, 0);
    });
}

#[test]
fn oldest_keys_are_evicted_and_counted_above_max_keys() {
    let mut fixture = Fixture::new(
        1,
        json!({ "deduplicate": { "key": "/k", "window": "1h", "maxKeys": 1000 } }),
        json!({}),
    );
    let build_bodies = |keys: std::ops::Range<u64>| keys.map(|key| json!({ "k": key }).to_string());
    (0..100).for_each(|batch| fixture.publish(build_bodies(batch * 100..(batch + 1) * 100), 0));
    fixture.advance_clock(SECOND);
    assert_eq!(
        (fixture.topic.collect_stats().dedup_key_count, fixture.topic.collect_stats().evicted_keys),
        (1000, 9000)
    );
    fixture.restart();
    fixture.publish(build_bodies(8999..10_000), 0);
    assert_eq!(
        (fixture.collect_channel_stats().depth, fixture.topic.collect_stats().duplicates),
        (10_001, 1000)
    );
}
