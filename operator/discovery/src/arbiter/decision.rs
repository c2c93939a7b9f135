//! Computes the next contents of the shards' ConfigMap. It performs no I/O.

use std::collections::BTreeMap;

use nsq_api::shards_config_map::{RECORDS_LOST_KEY, format_shard_key, parse_shard_key};
use nsq_peer::{ProposalError, ShardRecords, apply_proposal};

use super::Proposal;
use crate::cluster_state::RecordStatus;

/// The result of [`decide_update`]. The default describes an absent ConfigMap.
#[derive(Debug, Default)]
pub struct Decision {
    /// The ConfigMap's next `data`. The other fields apply once that is stored.
    pub data: BTreeMap<String, String>,
    pub records: ShardRecords,
    pub status: RecordStatus,
}

/// Applies `proposals` to the ConfigMap's `data`. `known` has the newest records that were seen
/// before `data` was read. With `may_rebuild`, they replace those that are lost or outdated.
pub fn decide_update(
    data: &BTreeMap<String, String>,
    known: &ShardRecords,
    proposals: &[Proposal],
    may_rebuild: bool,
) -> Decision {
    let (mut records, mut is_lost) = (ShardRecords::new(), data.contains_key(RECORDS_LOST_KEY));
    let mut data = data.clone();
    data.retain(|key, text| {
        let Some(shard) = parse_shard_key(key) else { return true };
        let parsed = serde_json::from_str(text).map(|record| records.insert(shard, record));
        is_lost |= parsed.is_err();
        parsed.is_ok() || !may_rebuild
    });
    let mut newer = known.clone();
    newer.retain(|shard, known| records.get(shard).is_none_or(|old| old.version < known.version));
    if may_rebuild {
        records.append(&mut newer);
        data.remove(RECORDS_LOST_KEY);
    } else if is_lost {
        return Decision { data, records, status: RecordStatus::Lost };
    }

    for (shard, record) in proposals.iter().filter(|(shard, _)| !newer.contains_key(shard)) {
        match apply_proposal(&mut records, *shard, record) {
            Ok(()) => tracing::info!(shard, ?record, "storing a shard record"),
            Err(ProposalError::VersionConflict { .. }) => {}
            Err(error) => tracing::warn!(shard, ?record, %error, "rejected an invalid proposal"),
        }
    }
    data.extend(records.iter().map(|(shard, record)| {
        let text = serde_json::to_string(record).expect("integers always serialize");
        (format_shard_key(*shard), text)
    }));
    let status = if newer.is_empty() { RecordStatus::Current } else { RecordStatus::Outdated };
    Decision { data, records, status }
}
