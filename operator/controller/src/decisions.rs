//! The reconciler's decisions, as pure functions of resources, observed state and the time.
//!
//! Nothing here performs I/O or reads a clock. [`crate::controller`] supplies the inputs and
//! applies the results.

pub mod cluster_status;
pub mod conditions;
pub mod declarations;
pub mod desired_state;
pub mod eviction;
pub mod first_channels;
pub mod homes;
pub mod in_sync_replicas;
pub mod name_owners;
pub mod observed_state;
pub mod outcome;
pub mod replication_status;
pub mod resource_set;
pub mod resource_status;
pub mod rollout;
pub mod scale_down;
pub mod shard_status;
pub mod spread;
pub mod upgrade;
pub mod volumes;

/// Parses a test fixture.
#[cfg(test)]
fn parse_yaml<T: serde::de::DeserializeOwned>(yaml: &str) -> T {
    serde_yaml::from_str(yaml).unwrap()
}
