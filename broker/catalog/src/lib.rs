//! The cluster's metadata: which topics and channels exist, and their desired state. No I/O.

mod catalog;
mod change;
mod desired_state;
mod entry;
mod key;
mod ownership;
mod settings_encoding;
mod update;
mod versioned;

pub use catalog::{Catalog, NameCounts, NameRecord, RetainedOwners, RetainedTopic, UpdateScope};
pub use change::{Action, AdminError, Change};
pub use desired_state::{DeclaredTopic, DesiredState, Home, parse_ordinal};
pub use entry::{CatalogEntry, Declaration, Rewind, UNKNOWN_CREATION_TIME};
pub use key::CatalogKey;
pub use update::{CatalogUpdate, CreationPolicy, DefaultAcks};
