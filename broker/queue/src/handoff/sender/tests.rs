use super::*;
use crate::dedup_window::DedupWindow;
use crate::test_support::{NOW, append_block, create_log, create_memory_budget};
use crate::topic_log::TopicLog;
use crate::{FIRST_CHANNEL_CURSOR, SECOND};

struct Fixture {
    sender: HandoffSender,
    cursors: CursorSet,
    log: TopicLog,
    routing: Routing,
}

#[derive(Debug, PartialEq)]
struct FrameSummary {
    stream_id: u64,
    first_sequence: u64,
    batch_count: usize,
}

impl Fixture {
    /// Creates two channels that have the same two blocks.
    fn new(cursor_target: HandoffTarget) -> Self {
        let (mut cursors, mut log) = (CursorSet::new(0, create_memory_budget()), create_log());
        for name in ["a", "b"] {
            cursors.get_or_create_channel(name);
        }
        for body in ["1", "2"] {
            cursors.accept(&append_block(&mut log, &[body]));
        }
        let routing = Routing { route: Route::ThroughHub, cursor_target, ..Routing::default() };
        Self { sender: HandoffSender::new(fastrand::Rng::with_seed(1)), cursors, log, routing }
    }

    fn poll_frame(&mut self, connection_id: u64) -> Option<FrameSummary> {
        self.poll_link(HubLink { hub: 0, connection_id }, NOW)
    }

    /// Gives hub 1 a higher priority than hub 0, and returns their links.
    fn rank_links(&mut self) -> [HubLink; 2] {
        [(0, LinkPriority::ForeignLeader), (1, LinkPriority::OwnLeader)].map(|(hub, priority)| {
            let link = HubLink { hub, connection_id: 1 };
            self.sender.set_link_priority(link, Some(priority));
            link
        })
    }

    fn poll_link(&mut self, link: HubLink, now: Now) -> Option<FrameSummary> {
        let Self { sender, cursors, log, routing } = self;
        let (mut output, dedup_window) = (Vec::new(), &mut DedupWindow::default());
        if sender.register_link(link, Waker::noop(), now.monotonic) {
            sender.encode_frame(
                &mut output,
                &mut Default::default(),
                &mut SendContext { cursors, log, dedup_window, routing, link, now },
            );
        }
        let Handoff { stream_id, first_sequence, batches, .. } =
            nsq_peer::decode_all(&output).unwrap().pop()?;
        let batch_count = nsq_peer::decode_all::<HandoffBatch>(batches).unwrap().len();
        Some(FrameSummary { stream_id, first_sequence, batch_count })
    }
}

#[test]
fn new_connection_resends_unacked_batches_under_their_sequence_numbers() {
    let mut fixture = Fixture::new(HandoffTarget::Only(0));
    let FrameSummary { stream_id, first_sequence, batch_count } = fixture.poll_frame(1).unwrap();
    assert_eq!((first_sequence, batch_count), (1, 2));
    let Fixture { sender, cursors, routing, .. } = &mut fixture;
    assert!(sender.handle_ack(0, stream_id, 1, cursors, routing, NOW.monotonic).is_some());
    assert_eq!(fixture.poll_frame(1), None);
    assert_eq!(
        fixture.poll_frame(2),
        Some(FrameSummary { stream_id, first_sequence: 2, batch_count: 1 })
    );
    assert_eq!(fixture.sender.count_unacked(FIRST_CHANNEL_CURSOR), 1);
}

#[test]
fn rejection_returns_only_batches_that_another_hub_may_have() {
    for (target, expected_count) in [(HandoffTarget::Only(0), 0), (HandoffTarget::AnyOtherHub, 2)] {
        let mut fixture = Fixture::new(target);
        let stream_id = fixture.poll_frame(1).unwrap().stream_id;
        let mut reject =
            || fixture.sender.handle_rejection(0, stream_id, &fixture.routing, NOW.monotonic);
        assert_eq!(reject().unwrap().len(), expected_count);
        assert!(reject().is_none());
        assert_eq!(fixture.poll_frame(1), None);
    }
}

#[test]
fn another_hub_takes_over_after_the_ack_timeout() {
    let mut fixture = Fixture::new(HandoffTarget::AnyOtherHub);
    fixture.poll_frame(1).unwrap();
    let deadline = fixture.sender.find_deadline(fixture.routing.route, NOW.monotonic);
    assert_eq!(deadline, NOW.monotonic + 4 * SECOND);
    assert!(fixture.sender.take_timed_out(1, &fixture.routing, deadline - 1).is_none());
    assert_eq!(fixture.sender.take_timed_out(1, &fixture.routing, deadline).unwrap().len(), 2);
}

#[test]
fn outranked_link_waits_only_briefly_for_one_that_does_not_poll() {
    let mut fixture = Fixture::new(HandoffTarget::AnyOtherHub);
    let [outranked, _] = fixture.rank_links();
    assert_eq!(fixture.poll_link(outranked, NOW), None);
    let deadline = fixture.sender.find_deadline(fixture.routing.route, NOW.monotonic);
    assert_eq!(deadline, NOW.monotonic + POLL_TIMEOUT);
    assert!(fixture.poll_link(outranked, Now { monotonic: deadline, ..NOW }).is_some());
}

#[test]
fn stalled_or_closed_link_outranks_no_other() {
    for (delay, is_closed, expected) in
        [(SECOND / 4, false, false), (SECOND, false, true), (0, true, true)]
    {
        let mut fixture = Fixture::new(HandoffTarget::AnyOtherHub);
        let [outranked, preferred] = fixture.rank_links();
        assert_eq!(fixture.poll_link(outranked, NOW), None);
        fixture.poll_link(preferred, NOW).unwrap();
        if is_closed {
            fixture.sender.set_link_priority(preferred, None);
        }
        fixture.cursors.accept(&append_block(&mut fixture.log, &["3"]));
        let now = Now { monotonic: NOW.monotonic + delay, ..NOW };
        assert_eq!(fixture.poll_link(outranked, now).is_some(), expected, "{delay} ns");
    }
}

#[test]
fn single_messages_share_a_frame_while_no_publisher_waits() {
    for (route, body_count, expected_delay) in [
        (Route::DirectFor(SECOND), 1, LINGER_INTERVAL),
        (Route::DirectFor(SECOND), MAX_LINGERING_COUNT as usize, 0),
        (Route::DirectWithHandoff, 1, 0),
    ] {
        let mut fixture = Fixture::new(HandoffTarget::AnyOtherHub);
        fixture.routing.route = route;
        fixture.poll_frame(1).unwrap();
        fixture.cursors.accept(&append_block(&mut fixture.log, &vec!["3"; body_count]));

        let (link, send_time) =
            (HubLink { hub: 0, connection_id: 1 }, NOW.monotonic + expected_delay);
        if expected_delay > 0 {
            assert_eq!(fixture.poll_link(link, Now { monotonic: send_time - 1, ..NOW }), None);
            assert_eq!(fixture.sender.find_deadline(route, NOW.monotonic), send_time);
        }
        assert!(
            fixture.poll_link(link, Now { monotonic: send_time, ..NOW }).is_some(),
            "{route:?}"
        );
    }
}

#[test]
fn full_frame_is_followed_by_the_next_at_once() {
    let mut fixture = Fixture::new(HandoffTarget::AnyOtherHub);
    fixture.routing.route = Route::DirectFor(SECOND);
    for body in ["x".repeat(MAX_FRAME_BYTES), "last".to_owned()] {
        fixture.cursors.accept(&append_block(&mut fixture.log, &[&body]));
    }
    let batch_counts = [(); 2].map(|()| fixture.poll_frame(1).map(|frame| frame.batch_count));
    assert_eq!(batch_counts, [Some(3), Some(1)]);
}
