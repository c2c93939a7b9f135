//! The settings of topics and channels, shared by the CRDs, the broker and manifest files.
//!
//! The doc comments of settings are also the CRDs' field descriptions. Every value that a schema
//! accepts must deserialize, so that it is rejected on apply and not afterwards in a condition.
//! The `validate` methods apply the schemas' rules to manifest files, and add the checks that
//! a schema cannot express.

mod access;
mod acks;
mod channel;
mod decimal;
mod delivery;
mod filter;
mod invalid_setting;
mod json_search;
mod period;
mod pointer;
mod priority_depths;
mod quota;
mod size;
pub mod syntax;
mod timestamp;
mod topic;

use serde::{Deserialize, Serialize};

pub use access::{Grantee, Rights, Subject, TopicAccess};
pub use acks::Acks;
pub use channel::{ChannelSettings, DeadLetter, Ordering, PRIORITY_OR_ORDERING_MESSAGE};
pub use decimal::Decimal;
pub use delivery::{FlowLimit, Priority, RateLimit, Retry};
pub use filter::{Condition, Filter};
pub use invalid_setting::InvalidSetting;
pub use period::Period;
pub use pointer::Pointer;
pub use priority_depths::{PRIORITY_COUNT, PriorityDepths};
pub use quota::{MemberQuota, QuotaExceeded, Quotas};
pub use size::Size;
pub use timestamp::{parse_sort_value, parse_timestamp};
pub use topic::{Deduplicate, Limits, Retention, TopicSettings, WhenFull};

/// Whether deleting a resource also deletes its data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
pub enum DeletionPolicy {
    #[default]
    Retain,
    Delete,
}

/// For `#[serde(skip_serializing_if)]`: omits a field that has its default value.
pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
