//! The follower's side: handles a leader's requests, and receives its stream.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use nsq_peer::{FollowerResponse, LeaderRequest, ReplicaId, RequestKind, ShardRecord, Term};
use tokio::sync::oneshot;
use tokio_util::task::AbortOnDropHandle;

use super::{Event, ReplicaTask};
use crate::replication::shared_replica::SharedReplica;
use crate::replication::{ReplicationLink, into_stream};

/// The stream from a leader. Dropping it ends the stream.
pub(super) struct FollowerSession {
    term: Term,
    task: AbortOnDropHandle<()>,
}

impl FollowerSession {
    pub fn term(&self) -> Term {
        self.term
    }

    pub fn is_running(&self) -> bool {
        !self.task.is_finished()
    }
}

/// A response that may be sent once the replica's state is stored.
pub(super) struct PendingResponse {
    term: Term,
    response: FollowerResponse,
    recipient: Recipient,
}

enum Recipient {
    Heartbeat(oneshot::Sender<FollowerResponse>),
    Stream(Box<ReplicationLink>),
}

impl ReplicaTask {
    pub(super) fn handle_event(&mut self, event: Event) -> Option<PendingResponse> {
        let (request, recipient) = match event {
            Event::Request(request, sender) => (request, Recipient::Heartbeat(sender)),
            Event::Stream(request, link) => (request, Recipient::Stream(link)),
            Event::ForcePromotion { version } => {
                tracing::warn!(shard = self.shared.shard(), version, "forcing a promotion");
                self.shared.with_replica(|replica| replica.force_promotion(version));
                return None;
            }
        };
        let is_leaving = self.is_shutting_down() || self.shared.is_faulty();
        let response = self.shared.with_replica(|replica| FollowerResponse {
            is_accepted: replica.accept_leader(request.term, &request.record),
            id: replica.stored().id,
            record: replica.record().cloned(),
            data_term: replica.stored().data_term,
            is_leaving,
            commit_mark: self.shared.rollback_detector().commit_mark(),
        });
        if response.is_accepted {
            self.handle_accepted_request(&request, is_leaving);
        }
        Some(PendingResponse { term: request.term, response, recipient })
    }

    fn handle_accepted_request(&mut self, request: &LeaderRequest, is_leaving: bool) {
        let (detector, shared) = (&mut self.leader_detector, &self.shared);
        shared.with_replica(|replica| match request.kind {
            RequestKind::Heartbeat => {
                detector.grant_lease(shared.now());
                replica.cancel_promotion();
                if replica.is_in_sync() {
                    shared.record_in_sync();
                    shared.update_rollback_detector(|detector| {
                        detector.handle_commit(request.commit_mark)
                    });
                }
            }
            RequestKind::Handover { is_leaving: is_leader_leaving } => {
                detector.release_lease();
                if !is_leaving {
                    replica.request_promotion(!is_leader_leaving);
                }
            }
            RequestKind::Stream => replica.begin_reconciliation(),
        });
    }

    /// Sends the response, unless the replica has taken a new id since it was computed.
    pub(super) fn respond(
        &mut self,
        PendingResponse { term, response, recipient }: PendingResponse,
    ) {
        if response.id != self.shared.with_replica(|replica| replica.stored().id) {
            return;
        }
        match recipient {
            Recipient::Heartbeat(sender) => _ = sender.send(response),
            // The heartbeat link carries the rejection too.
            Recipient::Stream(_) if !response.is_accepted => {}
            Recipient::Stream(link) => {
                let task = tokio::spawn(receive_stream(self.shared.clone(), term, response, link));
                self.session = Some(FollowerSession { term, task: AbortOnDropHandle::new(task) });
            }
        }
    }

    /// Leaves the in-sync set if staging does not fit and the leader may not remove this replica. The
    /// shard commits nothing until it has reconciled, which it can then do in place.
    pub(super) fn leave_in_sync_set_if_full(&mut self) {
        let (shared, lease_expiry_time) = (&self.shared, self.leader_detector.lease_expiry_time());
        if !shared.files().needs_in_place_reconciliation() || lease_expiry_time <= shared.now() {
            return;
        }
        let is_required =
            |record: &ShardRecord| record.in_sync.len() <= record.min_in_sync as usize;
        if shared.with_replica(|replica| {
            replica.is_in_sync()
                && replica.record().is_some_and(is_required)
                && replica.replace_id(ReplicaId(fastrand::u64(..)))
        }) {
            tracing::warn!(shard = shared.shard(), "no space to stage files; reconciling in place");
            self.session = None;
        }
    }

    /// Deletes the files of a retired shard, and of a replica that the placement has moved elsewhere.
    pub(super) async fn discard_files_if_obsolete(
        &mut self,
        record: Option<&ShardRecord>,
    ) -> io::Result<()> {
        let (Some(record), files) = (record, self.shared.files()) else { return Ok(()) };
        if record.is_retired() {
            return if files.is_empty() { Ok(()) } else { self.shared.clear_files().await };
        }
        let is_replaced = self.leader_detector.is_timed_out()
            && !files.is_empty()
            && self.shared.with_replica(|replica| {
                replica.is_surplus() && replica.replace_id(ReplicaId(fastrand::u64(..)))
            });
        if is_replaced {
            tracing::info!(shard = self.shared.shard(), "deleting a surplus replica");
            self.session = None;
            self.shared.store().await?;
            self.shared.clear_files().await?;
        }
        Ok(())
    }
}

async fn receive_stream(
    shared: Arc<SharedReplica>,
    term: Term,
    response: FollowerResponse,
    mut link: Box<ReplicationLink>,
) {
    let handle_reconciled = || {
        shared.update_rollback_detector(|detector| detector.handle_reconciliation(term));
        shared.with_replica(|replica| replica.set_data_term(term));
        shared.set_error(None);
        shared.notify_change();
    };
    let error = match link.send(&response).await {
        Ok(()) => shared.files().receive(into_stream(*link), handle_reconciled).await,
        Err(error) => error,
    };
    if error.kind() == ErrorKind::StorageFull {
        shared.set_error(Some(error.to_string()));
    } else {
        tracing::info!(shard = shared.shard(), %error, "the stream from the leader has ended");
    }
}
