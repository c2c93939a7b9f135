//! The peer protocol: every frame that brokers exchange with each other and with discovery. No I/O.
//!
//! Both ends of a link first send a [`Hello`]. A link between brokers then carries data frames
//! ([`PeerFrame`], in postcard), and a link from discovery carries control frames ([`ToBroker`] and
//! [`FromBroker`], in JSON).

mod admin;
mod arbiter;
mod audit;
mod browse;
mod catalog_delta;
mod codec;
mod edit;
mod failure;
mod frame;
mod handoff;
mod hello;
mod message_batch;
mod prefetch;
mod reject_reason;
mod replication;
mod report;
mod rewind;
mod rights;
mod shard;
mod shard_summary;
mod totals;
mod tunnel;

pub use admin::{AdminRequest, AdminResponse, ClientConnection};
pub use arbiter::{ProposalError, ShardRecords, apply_proposal};
pub use audit::{AdminInterface, AuditRecord, USER_HEADER};
pub use browse::{
    BrowseQuery, BrowsedMessage, BrowsedOrigin, MessageOrder, MessageState, Page, PageToken,
};
pub use catalog_delta::CatalogDelta;
pub use codec::{DecodeError, decode, decode_all, encode};
pub use edit::{EditAction, EditCounts};
pub use failure::{ClientIdentity, Failure, FailureCause, MessageFailure};
pub use frame::PeerFrame;
pub use handoff::{
    DirectDelivery, Handoff, HandoffBatch, HandoffCursor, HandoffKeys, HandoffOptions,
    HandoffOrigin,
};
pub use hello::{
    AUDIT_VERSION, CATALOG_PARTS_VERSION, HANDOFF_OPTIONS_VERSION, HUB_ADDRESSES_VERSION, Hello,
    ISOLATION_VERSION, LinkPurpose, REJECT_REASON_VERSION, REPLICATION_VERSION, RIGHTS_VERSION,
    ShardEpochs, TUNNEL_VERSION, VersionMismatch,
};
pub use message_batch::MessageBatch;
pub use prefetch::{Credit, FlowUpdate, Outcome, PrefetchedBatch, Settlement};
pub use reject_reason::RejectReason;
pub use replication::{CommitMark, FollowerResponse, LeaderRequest, RequestKind, Term};
pub use report::{
    BlockedKey, ChannelReport, FromBroker, HungConsumer, Report, StorageLimit, ToBroker,
    TopicReport,
};
pub use rewind::RewindPreview;
pub use rights::{OwnerRecords, check_rights};
pub use shard::{
    HubLocation, Placement, ReplicaId, ReplicaState, ReplicaStatus, ShardDirectory, ShardRecord,
};
pub use shard_summary::{ReplicaSummary, ShardSummary};
pub use totals::Totals;
pub use tunnel::TunnelStart;

/// A time since the Unix epoch, or a duration, in nanoseconds.
pub type Nanos = u64;
