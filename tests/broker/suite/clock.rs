//! Steps of the wall clock. The broker runs in the test process, because a child process cannot be
//! given its own clock.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, SystemTime};

use nsq_broker_tests::Client;
use nsq_log::Directory;
use nsq_memory::MemoryBudget;
use nsqd::{Clock, Host, Options};

use crate::support::*;

static CLOCK_OFFSET_HOURS: AtomicI64 = AtomicI64::new(0);

fn read_wall_clock() -> Duration {
    let hours = CLOCK_OFFSET_HOURS.load(Ordering::SeqCst);
    let (now, offset) =
        (SystemTime::UNIX_EPOCH.elapsed().unwrap(), HOUR * hours.unsigned_abs() as u32);
    if hours < 0 { now - offset } else { now + offset }
}

#[test]
fn clock_steps_do_not_affect_delivery_timers_or_id_uniqueness() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let _context = runtime.enter();
    let (options, _) = Options::load([]).unwrap();
    let (clock, memory) = (Clock::new(read_wall_clock), MemoryBudget::unlimited());
    let broker =
        Host::open(options, Directory::in_memory(), clock, memory.into(), 1).unwrap().front();
    let listener = nsq_net::listen(([127, 0, 0, 1], 0).into()).unwrap();
    let address = listener.local_addr().unwrap();
    runtime.spawn(async move {
        loop {
            let (socket, addresses) = nsq_net::accept(&listener).await;
            tokio::spawn(nsqd::tcp::serve(broker.clone(), Box::new(socket), addresses));
        }
    });

    let mut producer = Client::connect(address);
    let mut consumer = Client::connect(address).subscribe("t", "c", 100);
    producer.publish_deferred("t", HOUR, "not due in this test");
    let mut ids = BTreeSet::new();
    for hours in [-1, -24, 0, 48, 0] {
        producer.publish_deferred("t", SECOND / 10, "deferred");
        CLOCK_OFFSET_HOURS.store(hours, Ordering::SeqCst);
        producer.publish_batch("t", &generate_bodies(50));
        let messages = consumer.consume(51);
        assert_eq!(
            collect_sorted_bodies(&messages),
            [vec!["deferred".to_owned()], generate_bodies(50)].concat()
        );
        ids.extend(messages.into_iter().map(|message| message.id));
    }
    assert_eq!(ids.len(), 5 * 51);
    assert_eq!(consumer.round_trip(), []);
}
