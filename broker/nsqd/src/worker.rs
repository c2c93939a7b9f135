//! Runs one topic: the handle through which tasks share it, and the task that drives its timers
//! and flushes. Nothing here knows of other topics or of the catalog.

mod commit_gate;
mod flush;
mod flush_scheduler;
mod group_commit;
mod hub_rejections;
mod reported_totals;
mod topic_handle;
mod topic_loop;
mod waiter_queue;

pub use commit_gate::{CommitGate, LeadershipLost, SingleReplicaGate};
pub use flush::FlushGeneration;
pub use topic_handle::TopicHandle;
pub use topic_loop::WorkerContext;
