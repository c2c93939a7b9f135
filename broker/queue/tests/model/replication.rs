//! Delivery on a shard: only of committed messages, and only under the lease.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::task::{Wake, Waker};

use nsq_peer::{Credit, FlowUpdate};
use nsq_queue::{ConsumerKey, ConsumerKind, Lease, MILLISECOND, NEVER, Nanos, SECOND};
use serde_json::{Value, json};

use crate::fixture::{CHANNEL, Fixture};

#[derive(Debug)]
struct ManualLease(AtomicU64);

impl Lease for ManualLease {
    fn expiry_time(&self) -> Nanos {
        self.0.load(Relaxed)
    }
}

#[derive(Default)]
struct WakeFlag(AtomicBool);

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

fn create_replicated(topic: Value, channel: Value) -> (Fixture, Arc<ManualLease>) {
    let mut fixture = Fixture::new(1, topic, channel);
    let lease = Arc::new(ManualLease(NEVER.into()));
    fixture.topic.set_lease(lease.clone());
    fixture.reconcile();
    fixture.advance_clock(SECOND);
    (fixture, lease)
}

/// Returns a deduplicated topic, and one with an ordered channel.
fn create_restricted_topics() -> [(Fixture, Arc<ManualLease>); 2] {
    [
        create_replicated(json!({ "deduplicate": { "key": "/k", "window": "1h" } }), json!({})),
        create_replicated(json!({}), json!({ "ordering": { "key": "/k" } })),
    ]
}

fn publish_key(fixture: &mut Fixture, key: &str, delay: Nanos) {
    fixture.publish([json!({ "k": key }).to_string()], delay);
}

fn flush_topic(fixture: &mut Fixture, succeeds: bool) {
    assert!(fixture.topic.is_flush_requested());
    let flush = fixture.topic.begin_flush();
    fixture.topic.end_flush(flush, succeeds, fixture.now);
}

/// Returns the consumer's output, without running timers or flushes.
fn take_output(fixture: &mut Fixture, key: ConsumerKey, waker: &Waker) -> String {
    let mut output = Vec::new();
    _ = fixture.topic.poll_output(key, &mut output, waker, fixture.now);
    String::from_utf8_lossy(&output).into_owned()
}

fn subscribe_downstream(fixture: &mut Fixture) -> ConsumerKey {
    let kind = ConsumerKind::Downstream { supports_isolation: true };
    let key = fixture.topic.subscribe(CHANNEL, kind).unwrap();
    let credit = Credit { messages: 10, bytes: 1 << 20 };
    fixture.topic.handle_flow_update(key, FlowUpdate { credit, settlements: vec![] }, fixture.now);
    key
}

#[test]
fn clients_and_downstream_brokers_receive_only_committed_messages() {
    for subscribe in [|fixture: &mut Fixture| fixture.subscribe(10), subscribe_downstream] {
        for (mut fixture, _) in create_restricted_topics() {
            let key = subscribe(&mut fixture);
            publish_key(&mut fixture, "first", 0);
            assert!(fixture.topic.is_flush_requested());
            let flush = fixture.topic.begin_flush();
            publish_key(&mut fixture, "second", 0);
            assert_eq!(take_output(&mut fixture, key, Waker::noop()), "");

            fixture.topic.end_flush(flush, true, fixture.now);
            let output = take_output(&mut fixture, key, Waker::noop());
            assert!(output.contains("first") && !output.contains("second"), "{output}");
            flush_topic(&mut fixture, true);
            assert!(take_output(&mut fixture, key, Waker::noop()).contains("second"));
        }
    }
}

#[test]
fn due_message_waits_for_its_commit() {
    for (mut fixture, _) in create_restricted_topics() {
        let key = fixture.subscribe(10);
        publish_key(&mut fixture, "deferred", MILLISECOND);
        let flush = fixture.topic.begin_flush();
        fixture.advance_clock(2 * MILLISECOND);
        assert_eq!(take_output(&mut fixture, key, Waker::noop()), "");
        fixture.topic.end_flush(flush, true, fixture.now);
        assert_eq!(fixture.receive(key).len(), 1);
    }
}

#[test]
fn failed_flush_delivers_nothing_and_is_retried_by_maintenance() {
    for (mut fixture, _) in create_restricted_topics() {
        let key = fixture.subscribe(10);
        publish_key(&mut fixture, "first", 0);
        flush_topic(&mut fixture, false);
        assert!(!fixture.topic.is_flush_requested());
        assert_eq!(take_output(&mut fixture, key, Waker::noop()), "");
        fixture.advance_clock(SECOND);
        assert_eq!(fixture.receive(key).len(), 1);
    }
}

#[test]
fn expired_lease_stops_delivery_and_queued_output_until_it_is_renewed() {
    for (mut fixture, lease) in create_restricted_topics() {
        let (key, flag) = (fixture.subscribe(10), Arc::<WakeFlag>::default());
        let waker = Waker::from(flag.clone());
        publish_key(&mut fixture, "queued", 0);
        flush_topic(&mut fixture, true);

        lease.0.store(fixture.now.monotonic, Relaxed);
        assert_eq!(take_output(&mut fixture, key, &waker), "");
        fixture.advance_clock(5 * SECOND);
        assert!(!flag.0.load(Relaxed));
        lease.0.store(fixture.now.monotonic + SECOND, Relaxed);
        fixture.advance_clock(100 * MILLISECOND);
        assert!(flag.0.load(Relaxed));
        assert!(take_output(&mut fixture, key, &waker).contains("queued"));

        fixture.advance_clock(SECOND);
        publish_key(&mut fixture, "waiting", 0);
        fixture.advance_clock(5 * SECOND);
        assert_eq!(fixture.collect_channel_stats().depth, 1);
        lease.0.store(NEVER, Relaxed);
        fixture.advance_clock(100 * MILLISECOND);
        assert!(take_output(&mut fixture, key, &waker).contains("waiting"));
    }
}

#[test]
fn other_topics_need_neither_a_commit_nor_the_lease() {
    let (mut fixture, lease) = create_replicated(json!({}), json!({}));
    lease.0.store(0, Relaxed);
    let key = fixture.subscribe(10);
    publish_key(&mut fixture, "first", 0);
    assert!(!fixture.topic.is_flush_requested());
    assert!(take_output(&mut fixture, key, Waker::noop()).contains("first"));
}
