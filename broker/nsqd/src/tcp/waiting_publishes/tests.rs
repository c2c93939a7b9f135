use std::task::Waker;

use futures::future::pending;
use nsq_protocol::ErrorCode;
use tokio::sync::oneshot;

use super::*;

const OK: &str = "\0\0\0\x06\0\0\0\0OK";

/// Returns a future that succeeds with the sent value, and fails if the sender is dropped.
fn create_future<T: Send + 'static>() -> (oneshot::Sender<T>, BoxFuture<'static, Result<T, Error>>)
{
    let (sender, receiver) = oneshot::channel();
    (sender, receiver.map(|result| result.map_err(|_| ErrorCode::PubFailed.with_cause(""))).boxed())
}

/// Returns the frames that have become ready, and whether a publish has failed.
fn take_frames(publishes: &mut WaitingPublishes) -> (String, bool) {
    let is_failed = publishes.poll_replies(&mut Context::from_waker(Waker::noop())).is_err();
    (String::from_utf8(std::mem::take(publishes.ready_frames())).unwrap(), is_failed)
}

#[test]
fn replies_keep_the_order_of_the_commands() {
    let mut publishes = WaitingPublishes::default();
    let [first, second] = [("a", 1), ("b", 2)].map(|(frames, command_count)| {
        let (sender, ack) = create_future();
        publishes.push_written(&mut frames.into(), command_count, ack);
        sender
    });
    second.send(()).unwrap();
    assert_eq!(take_frames(&mut publishes), ("a".to_owned(), false));
    first.send(()).unwrap();
    assert_eq!(take_frames(&mut publishes), (format!("{OK}b{OK}{OK}"), false));
    assert!(publishes.is_empty());
}

#[test]
fn failed_write_discards_later_publishes_and_follows_earlier_replies() {
    let mut publishes = WaitingPublishes::default();
    let ((first, ack), (_, failed_write)) = (create_future(), create_future());
    publishes.push_written(&mut Vec::new(), 1, ack);
    publishes.push_unwritten(&mut "a".into(), 1, 1, failed_write);
    publishes.push_unwritten(&mut "b".into(), 1, 1, async { panic!("it was written") }.boxed());
    assert_eq!(take_frames(&mut publishes), (String::new(), false));
    assert!(publishes.is_full(&MemoryBudget::unlimited()));

    first.send(()).unwrap();
    assert_eq!(take_frames(&mut publishes), (format!("{OK}a"), true));
    assert!(publishes.is_empty());
}

#[test]
fn entries_and_bytes_are_bounded() {
    for (message_bytes, expected_count) in [(0, MAX_ENTRY_COUNT), (MAX_BYTES / 2, 2)] {
        let (mut publishes, mut entry_count) = (WaitingPublishes::default(), 0);
        while !publishes.is_full(&MemoryBudget::unlimited()) {
            publishes.push_unwritten(&mut Vec::new(), 1, message_bytes, pending().boxed());
            entry_count += 1;
        }
        assert_eq!(entry_count, expected_count);
    }
}
