//! Handoff: a broker transfers the ownership of messages to a hub.
//!
//! The sender numbers its batches within a stream. The hub writes each number once and in order,
//! and acknowledges it after a flush. Until then the sender keeps the messages in its own log.
//!
//! A batch may consist of messages that are in flight to the sender's clients. See
//! `channel::direct_delivery`.

mod batch_selection;
mod direct_targets;
mod link_affinity;
mod receiver;
mod sender;
mod stream;
mod unacked_batch;

use crate::{MILLISECOND, Nanos};
pub(crate) use batch_selection::SendContext;
pub(crate) use direct_targets::DirectTargets;
pub(crate) use receiver::{FAILED_FLUSH_MARKER, HandoffReceiver, resolve_targets};
pub(crate) use sender::HandoffSender;
pub(crate) use unacked_batch::{Payload, UnackedBatch};

/// How long messages wait for the preferred link, which does not poll if its socket is full.
const POLL_TIMEOUT: Nanos = 10 * MILLISECOND;

/// One connection to a hub.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HubLink {
    /// The hub's ordinal.
    pub hub: u32,
    /// A later connection to the same hub has a higher id.
    pub connection_id: u64,
}

/// The rank of a link among the targets of [`crate::HandoffTarget::AnyOtherHub`], lowest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LinkPriority {
    /// The shard delivers nothing until its handover, which each direct delivery would delay.
    Quiescing,
    /// Another hub leads the shard, so the consumers of released sidecars cannot reach it.
    ForeignLeader,
    /// The shard's own hub leads it.
    OwnLeader,
}
