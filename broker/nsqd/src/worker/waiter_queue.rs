use std::collections::VecDeque;

use tokio::sync::oneshot;

/// Tasks that wait for a value of `K` to be reached, in ascending order. Dropping the queue fails
/// them.
///
/// Cancelled waiters are removed before the queue grows, so its size is proportional to the largest
/// number of live ones.
#[derive(Debug, Default)]
pub(super) struct WaiterQueue<K>(VecDeque<(K, oneshot::Sender<()>)>);

impl<K: Ord> WaiterQueue<K> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds a waiter for `key`. This takes constant amortized time if keys arrive in order.
    pub fn add(&mut self, key: K, waiter: oneshot::Sender<()>) {
        if self.0.len() == self.0.capacity() {
            self.0.retain(|(_, waiter)| !waiter.is_closed());
            self.0.reserve(self.0.len());
        }
        let index = self.0.iter().rposition(|(other, _)| *other <= key).map_or(0, |last| last + 1);
        self.0.insert(index, (key, waiter));
    }

    /// Fails the waiters up to `last_key`.
    pub fn fail_up_to(&mut self, last_key: K) {
        while self.0.pop_front_if(|(key, _)| *key <= last_key).is_some() {}
    }

    /// Completes the waiters up to `reached`, and removes the cancelled ones that follow them.
    pub fn complete_up_to(&mut self, reached: K) {
        while let Some((_, waiter)) =
            self.0.pop_front_if(|(key, waiter)| *key <= reached || waiter.is_closed())
        {
            _ = waiter.send(());
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot::error::TryRecvError;

    use super::*;

    fn add_waiter(waiters: &mut WaiterQueue<u32>, key: u32) -> oneshot::Receiver<()> {
        let (sender, receiver) = oneshot::channel();
        waiters.add(key, sender);
        receiver
    }

    #[test]
    fn waiters_are_removed_when_completed_or_cancelled() {
        let mut waiters = WaiterQueue::default();
        let [mut second, mut first] = [20, 10].map(|key| add_waiter(&mut waiters, key));

        waiters.complete_up_to(10);
        assert_eq!((first.try_recv(), second.try_recv()), (Ok(()), Err(TryRecvError::Empty)));

        drop(second);
        waiters.complete_up_to(10);
        assert!(waiters.is_empty());
    }

    #[test]
    fn cancelled_waiters_do_not_accumulate_behind_a_live_one() {
        let mut waiters = WaiterQueue::default();
        let mut live = add_waiter(&mut waiters, 0);
        (1..10_000).for_each(|key| drop(add_waiter(&mut waiters, key)));
        assert!(waiters.0.capacity() <= 8, "capacity {}", waiters.0.capacity());

        waiters.complete_up_to(0);
        assert_eq!(live.try_recv(), Ok(()));
    }
}
