//! Stores a desired state that exceeds one ConfigMap, compressed and split among others.
//!
//! The parts are in one of two slots. The operator fills the slot that is not in use, and then
//! commits it by writing a [`PartIndex`] to the cluster's ConfigMap. A reader that is two revisions
//! late finds that the checksum differs, so it never gets a mixture of revisions.

use std::collections::BTreeMap;
use std::io::Read;

use flate2::Compression;
use flate2::read::{GzDecoder, GzEncoder};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::config_map::DESIRED_STATE_KEY;
use crate::names::ClusterId;

/// The key of the [`PartIndex`] in the cluster's ConfigMap. It is empty if there are no parts.
pub const PART_INDEX_KEY: &str = "declarations-parts.json";
/// The key in a part's `binaryData`.
pub const PART_KEY: &str = "declarations.json.gz";
/// The number of parts in a slot. RBAC grants access to them by name, so it is fixed.
pub const MAX_PART_COUNT: usize = 64;
/// Below Kubernetes' limit of 1 MiB.
const MAX_PART_LEN: usize = 1_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
enum Slot {
    A,
    B,
}

/// Identifies the parts of one revision.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct PartIndex {
    slot: Slot,
    count: usize,
    /// The CRC-32 of the concatenated parts.
    checksum: u32,
}

impl PartIndex {
    /// Parses the index in the `data` of the cluster's ConfigMap, if it has a valid one.
    pub fn from_data(data: &BTreeMap<String, String>) -> Option<Self> {
        serde_json::from_str(data.get(PART_INDEX_KEY)?).ok()
    }

    /// Compresses and splits `json`, for the slot that `committed` does not use. Returns `None` if
    /// it needs more than [`MAX_PART_COUNT`] parts.
    pub fn split_json(json: &str, committed: Option<Self>) -> Option<(Self, Vec<Vec<u8>>)> {
        let mut bytes = Vec::new();
        let mut encoder = GzEncoder::new(json.as_bytes(), Compression::new(3));
        encoder.read_to_end(&mut bytes).expect("reading from memory cannot fail");
        let parts = Vec::from_iter(bytes.chunks(MAX_PART_LEN).map(<[u8]>::to_vec));
        let slot =
            if committed.is_some_and(|index| index.slot == Slot::A) { Slot::B } else { Slot::A };
        let index = Self { slot, count: parts.len(), checksum: crc32fast::hash(&bytes) };
        (index.count <= MAX_PART_COUNT).then_some((index, parts))
    }

    /// Iterates over the names of the parts' ConfigMaps, in order.
    pub fn iter_names(self, id: &ClusterId) -> impl Iterator<Item = String> + use<> {
        iter_slot_names(id, self.slot).take(self.count)
    }

    /// Decodes the concatenated parts, or returns `None` if they are not those of this index.
    fn decode_parts<T: DeserializeOwned>(self, bytes: &[u8]) -> Option<T> {
        if crc32fast::hash(bytes) != self.checksum {
            return None;
        }
        let mut json = String::new();
        GzDecoder::new(bytes).read_to_string(&mut json).ok()?;
        serde_json::from_str(&json).ok()
    }
}

/// Returns every name that a part of the cluster `id` can have.
pub fn list_part_names(id: &ClusterId) -> Vec<String> {
    [Slot::A, Slot::B].into_iter().flat_map(|slot| iter_slot_names(id, slot)).collect()
}

/// Reads the desired state that the `data` of the cluster's ConfigMap contains or refers to. Returns
/// `None` if it is missing, corrupt or overwritten, and fails only if a request does.
pub async fn read_desired_state<T: DeserializeOwned>(
    api: &Api<ConfigMap>,
    id: &ClusterId,
    data: &BTreeMap<String, String>,
) -> kube::Result<Option<T>> {
    let Some(index) = PartIndex::from_data(data) else {
        return Ok(data.get(DESIRED_STATE_KEY).and_then(|json| serde_json::from_str(json).ok()));
    };
    let mut bytes = Vec::new();
    for name in index.iter_names(id) {
        let part = api
            .get_opt(&name)
            .await?
            .and_then(|config_map| config_map.binary_data?.remove(PART_KEY));
        let Some(mut part) = part else { return Ok(None) };
        bytes.append(&mut part.0);
    }
    Ok(index.decode_parts(&bytes))
}

fn iter_slot_names(id: &ClusterId, slot: Slot) -> impl Iterator<Item = String> + use<> {
    let prefix = format!("{}-{slot:?}", id.config_map_name()).to_lowercase();
    (0..MAX_PART_COUNT).map(move |index| format!("{prefix}{index}"))
}

#[cfg(test)]
mod tests {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

    use super::*;

    /// Returns 100,000 names that compress to more than one part.
    fn generate_names(seed: u64) -> Vec<String> {
        let hash = |value: (u64, u32)| BuildHasherDefault::<DefaultHasher>::new().hash_one(value);
        (0..100_000).map(|index| format!("{:x}-{index}", hash((seed, index)))).collect()
    }

    #[test]
    fn parts_decode_only_if_all_are_of_the_indexed_revision() {
        let split = |names: &[String], committed| {
            PartIndex::split_json(&serde_json::to_string(names).unwrap(), committed).unwrap()
        };
        let decode = |index: PartIndex, parts: &[Vec<u8>]| -> Option<Vec<String>> {
            index.decode_parts(&parts.concat())
        };
        let names = generate_names(1);
        let (first, parts) = split(&names, None);
        let (second, _) = split(&[], Some(first));
        let (third, later_parts) = split(&generate_names(3), Some(second));

        let id = ClusterId { namespace: "shop".to_owned(), name: "main".to_owned() };
        let list_names = |index: PartIndex| Vec::from_iter(index.iter_names(&id));
        assert_eq!(list_names(first), ["main-declarations-a0", "main-declarations-a1"]);
        assert_eq!(list_names(second), ["main-declarations-b0"]);
        assert_eq!(list_names(third), list_names(first));

        assert!(decode(first, &parts) == Some(names));
        assert_eq!(decode(first, &parts[..1]), None);
        assert_eq!(decode(first, &[later_parts[0].clone(), parts[1].clone()]), None);
        assert_eq!(decode(first, &later_parts), None);
    }
}
