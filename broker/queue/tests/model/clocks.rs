//! Delays and key windows when a process with another monotonic clock opens the topic.

use nsq_queue::{Nanos, SECOND};
use serde_json::json;

use crate::fixture::Fixture;

const MINUTE: Nanos = 60 * SECOND;

/// Monotonic time minus wall time, in minutes.
const SKEWS: [i64; 3] = [-480, 0, 480];

fn set_skew(fixture: &mut Fixture, skew_minutes: i64) {
    fixture.now.monotonic = fixture.now.wall.strict_add_signed(skew_minutes * MINUTE as i64);
    fixture.restart();
}

/// Creates a topic with a window of one hour, and publishes a message with a delay of one hour.
fn publish_with_skew(skew_minutes: i64) -> Fixture {
    let settings = json!({ "deduplicate": { "key": "/k", "window": "1h" } });
    let mut fixture = Fixture::new(1, settings, json!({}));
    set_skew(&mut fixture, skew_minutes);
    fixture.publish([json!({ "k": 1 }).to_string()], 60 * MINUTE);
    fixture
}

#[track_caller]
fn assert_delay_and_window_end_after(fixture: &mut Fixture, duration: Nanos) {
    let key = fixture.subscribe(10);
    let count_delivered_and_keys = |fixture: &mut Fixture| {
        (fixture.consume(key).len(), fixture.topic.collect_stats().dedup_key_count)
    };
    fixture.advance_clock(duration - 5 * SECOND);
    assert_eq!(count_delivered_and_keys(fixture), (0, 1));
    fixture.advance_clock(10 * SECOND);
    assert_eq!(count_delivered_and_keys(fixture), (1, 0));
}

#[test]
fn delays_and_key_windows_follow_the_wall_clock_between_processes() {
    for (old_skew, new_skew) in SKEWS.into_iter().flat_map(|old| SKEWS.map(|new| (old, new))) {
        // Without an idle period, only the log has the message and its key.
        for idle_duration in [0, 10 * MINUTE] {
            println!("from {old_skew} to {new_skew} after {idle_duration} ns");
            let mut fixture = publish_with_skew(old_skew);
            fixture.advance_clock(idle_duration);
            fixture.now.wall += 20 * MINUTE;
            set_skew(&mut fixture, new_skew);
            assert_delay_and_window_end_after(&mut fixture, 40 * MINUTE - idle_duration);
        }
    }
}

#[test]
fn delays_and_key_windows_continue_if_the_new_wall_clock_is_behind() {
    let mut fixture = publish_with_skew(0);
    fixture.advance_clock(SECOND);
    fixture.now.wall -= 480 * MINUTE;
    set_skew(&mut fixture, 0);
    assert_delay_and_window_end_after(&mut fixture, 60 * MINUTE);
}
