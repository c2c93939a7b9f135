//! The public methods of [`super::Topic`], with one module for each use case.

mod blockers;
mod browse;
mod consume;
mod dead_letters;
mod edit;
mod enqueue;
mod handoff;
mod import;
mod maintenance;
mod open;
mod prefetch;
mod priority_spill;
mod publish;
mod receive;
mod reconcile;
mod redrive;
mod replication;
mod spill;
mod stats;

pub use browse::SearchMatch;
pub use dead_letters::DeadLetterBatch;
pub use edit::EditError;
pub use import::ImportedMessage;
pub use maintenance::PendingFlush;
pub use redrive::{Redrive, RedriveError};
