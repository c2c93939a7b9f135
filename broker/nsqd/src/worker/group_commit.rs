//! Combines small concurrent publishes from different connections into one write.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::task::Poll;

use nsq_log::Position;
use nsq_protocol::Bodies;
use parking_lot::Mutex;

/// Above this size, copying a publish into a group costs more than a separate write.
const MAX_PUBLISH_BYTES: usize = 4 << 10;

/// The size of one block of the log.
const MAX_GROUP_BYTES: usize = 32 << 10;

/// Assigns a topic's publishes to groups.
#[derive(Debug, Default)]
pub(super) struct GroupCommit {
    last_client: Option<SocketAddr>,
    /// Weak, so that a group is never written if all of its members have disconnected.
    open_group: Weak<Mutex<GroupState>>,
}

#[derive(Debug)]
enum GroupState {
    /// Holds the encoded messages of the members so far.
    Open(Vec<u8>),
    Written {
        log_end: Position,
    },
    Failed,
}

/// One publish's membership in a group.
pub struct GroupMember(Arc<Mutex<GroupState>>);

impl GroupCommit {
    /// Adds a publish to a group. Returns `None` if it is large, or if the previous publish came
    /// from the same client, which suggests that there is no other producer to wait for.
    pub fn join(&mut self, client: SocketAddr, batches: &[Bodies]) -> Option<GroupMember> {
        let is_only_client = self.last_client.replace(client).is_none_or(|last| last == client);
        let byte_count: usize = batches.iter().map(|bodies| bodies.0.len()).sum();
        if is_only_client || byte_count > MAX_PUBLISH_BYTES {
            return None;
        }
        let try_append = |group: &Arc<Mutex<GroupState>>| match &mut *group.lock() {
            GroupState::Open(buffer) if buffer.len() + byte_count <= MAX_GROUP_BYTES => {
                batches.iter().for_each(|bodies| buffer.extend_from_slice(bodies.0));
                true
            }
            _ => false,
        };
        let group = self.open_group.upgrade().filter(try_append);
        group.or_else(|| Some(self.start_group()).filter(try_append)).map(GroupMember)
    }

    fn start_group(&mut self) -> Arc<Mutex<GroupState>> {
        let group = Arc::new(Mutex::new(GroupState::Open(Vec::with_capacity(MAX_PUBLISH_BYTES))));
        self.open_group = Arc::downgrade(&group);
        group
    }
}

impl GroupMember {
    /// Yields once, so that other ready connections can join. The first member to resume then
    /// calls its `write` for the whole group. Returns the end of the log, or `None` on failure.
    pub async fn commit(self, write: impl FnOnce(Bodies) -> Option<Position>) -> Option<Position> {
        // Tokio's `yield_now` would poll the I/O driver first, which costs a system call.
        let mut has_yielded = false;
        poll_fn(|context| {
            if std::mem::replace(&mut has_yielded, true) {
                return Poll::Ready(());
            }
            context.waker().wake_by_ref();
            Poll::Pending
        })
        .await;

        let mut state = self.0.lock();
        let log_end = match &*state {
            GroupState::Open(buffer) => write(Bodies(buffer)),
            GroupState::Written { log_end } => Some(*log_end),
            GroupState::Failed => None,
        };
        *state = log_end.map_or(GroupState::Failed, |log_end| GroupState::Written { log_end });
        log_end
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn join(group_commit: &mut GroupCommit, port: u16, bytes: &[u8]) -> Option<GroupMember> {
        group_commit.join(SocketAddr::from(([127, 0, 0, 1], port)), &[Bodies(bytes)])
    }

    #[test]
    fn single_client_and_large_publishes_bypass_groups() {
        let group_commit = &mut GroupCommit::default();
        assert!(join(group_commit, 1, b"a").is_none());
        assert!(join(group_commit, 1, b"b").is_none());
        assert!(join(group_commit, 2, &[0; MAX_PUBLISH_BYTES + 1]).is_none());
        assert!(join(group_commit, 3, &[0; MAX_PUBLISH_BYTES]).is_some());
    }

    #[tokio::test]
    async fn members_share_one_write_and_its_result() {
        for expected in [Some(Position { segment: 1, offset: 2 }), None] {
            let group_commit = &mut GroupCommit::default();
            join(group_commit, 1, b"bypasses");
            drop(join(group_commit, 2, b"disconnects"));
            let members = [join(group_commit, 3, b"a"), join(group_commit, 4, b"b")];

            let mut writes = Vec::new();
            for member in members {
                let write = |bodies: Bodies| {
                    writes.push(bodies.0.to_vec());
                    expected
                };
                assert_eq!(member.unwrap().commit(write).await, expected);
            }
            assert_eq!(writes, [b"ab"]);
        }
    }
}
