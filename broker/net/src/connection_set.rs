//! Bounds the connections of a port by eviction, so that idle ones cannot lock new ones out.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;

use tokio::task::AbortHandle;

/// Eviction leaves at least this many connections, so that a port keeps serving under memory
/// pressure.
const MIN_CONNECTION_COUNT: usize = 16;

/// The tasks that own a port's connections. Eviction aborts the oldest task of the remote address
/// that has the most, so a host that opens many connections displaces only its own.
pub struct ConnectionSet {
    max_count: usize,
    next_sequence: u64,
    tasks: BTreeMap<IpAddr, VecDeque<ConnectionTask>>,
}

struct ConnectionTask {
    /// Orders tasks by age across addresses.
    sequence: u64,
    handle: AbortHandle,
}

impl ConnectionSet {
    /// Creates a set that holds up to `max_count` connections.
    pub fn new(max_count: usize) -> Self {
        Self { max_count, next_sequence: 0, tasks: BTreeMap::new() }
    }

    /// Spawns `task`, and evicts another if that exceeds `max_count`.
    pub fn spawn(&mut self, address: IpAddr, task: impl Future<Output = ()> + Send + 'static) {
        let handle = tokio::spawn(task).abort_handle();
        self.tasks
            .entry(address)
            .or_default()
            .push_back(ConnectionTask { sequence: self.next_sequence, handle });
        self.next_sequence += 1;
        let count = self.remove_finished();
        self.evict(count, self.max_count);
    }

    /// Evicts half of the connections, to free memory.
    pub fn evict_half(&mut self) {
        let count = self.remove_finished();
        self.evict(count, count / 2);
    }

    /// Removes the finished tasks, and returns the number that are still running.
    fn remove_finished(&mut self) -> usize {
        self.tasks.retain(|_, tasks| {
            tasks.retain(|task| !task.handle.is_finished());
            !tasks.is_empty()
        });
        self.tasks.values().map(VecDeque::len).sum()
    }

    fn evict(&mut self, count: usize, target_count: usize) {
        for _ in target_count.max(MIN_CONNECTION_COUNT)..count {
            let busiest = self.tasks.values_mut().max_by_key(|tasks| {
                (tasks.len(), Reverse(tasks.front().map(|task| task.sequence)))
            });
            if let Some(task) = busiest.and_then(VecDeque::pop_front) {
                task.handle.abort();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot;

    use super::*;

    /// Spawns a task for host 10.0.0.`host`. It ends when the returned sender is dropped.
    fn connect(connections: &mut ConnectionSet, host: u8) -> oneshot::Sender<()> {
        let (sender, receiver) = oneshot::channel();
        connections.spawn([10, 0, 0, host].into(), async { _ = receiver.await });
        sender
    }

    #[tokio::test]
    async fn busiest_address_loses_its_oldest_connections() {
        let mut connections = ConnectionSet::new(40);
        let mut senders = vec![connect(&mut connections, 1)];
        senders.extend((0..50).map(|_| connect(&mut connections, 2)));
        senders.push(connect(&mut connections, 3));
        let find_closed = |senders: &[oneshot::Sender<()>]| {
            Vec::from_iter((0..senders.len()).filter(|index| senders[*index].is_closed()))
        };
        senders[12].closed().await;
        assert_eq!(find_closed(&senders), Vec::from_iter(1..=12));
        connections.evict_half();
        senders[32].closed().await;
        assert_eq!(find_closed(&senders), Vec::from_iter(1..=32));
    }

    #[tokio::test]
    async fn finished_connections_do_not_count() {
        let mut connections = ConnectionSet::new(16);
        let oldest = connect(&mut connections, 1);
        for _ in 0..100 {
            drop(connect(&mut connections, 1));
            tokio::task::yield_now().await;
        }
        assert!(!oldest.is_closed());
    }
}
