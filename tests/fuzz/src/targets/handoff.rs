//! The input's parts are handoffs. A hub delivers the same messages when each handoff is resent,
//! also after a crash, and leaves none in flight or lost.

use nsq_log::Directory;
use nsq_peer::Handoff;

use crate::fixture::Fixture;
use crate::input::split_parts;

#[derive(PartialEq)]
enum Resend {
    Never,
    Immediately,
    AfterCrash,
}

/// Panics if resending a handoff changes the deliveries.
pub fn check(input: &[u8]) {
    let handoffs =
        split_parts(input).into_iter().filter_map(|part| postcard::from_bytes(part).ok());
    let handoffs: Vec<Handoff> = handoffs.collect();
    let (mut expected, duplicate_count) = collect_deliveries(&handoffs, Resend::Never);
    assert_eq!(collect_deliveries(&handoffs, Resend::Immediately).0, expected);

    let (mut delivered, _) = collect_deliveries(&handoffs, Resend::AfterCrash);
    // A partly deduplicated batch is accepted again unless it was flushed.
    if duplicate_count > 0 {
        expected.dedup();
        delivered.dedup();
    }
    assert_eq!(delivered, expected);
}

/// Returns the delivered messages and the number that deduplication dropped.
fn collect_deliveries(handoffs: &[Handoff], resend: Resend) -> (Vec<Vec<u8>>, u64) {
    let directory = Directory::in_memory();
    let mut fixture = Fixture::open(&directory).unwrap();
    for handoff in handoffs {
        if fixture.topic.receive_handoff(handoff, None, fixture.now).is_ok()
            && resend != Resend::Never
        {
            if resend == Resend::AfterCrash {
                fixture = Fixture::open(&directory).unwrap();
            }
            fixture.topic.receive_handoff(handoff, None, fixture.now).unwrap();
        }
        // A sender resends every unacknowledged batch, so this one must be durable first.
        fixture.flush_and_checkpoint();
    }
    let (deliveries, stats) = (fixture.consume(), fixture.topic.collect_stats());
    for channel in stats.channels {
        assert_eq!((channel.in_flight, channel.counters.lost), (0, 0), "{}", channel.name);
    }
    (deliveries, stats.duplicates)
}
