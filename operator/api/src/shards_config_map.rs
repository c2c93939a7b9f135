//! The format of the ConfigMap with the shards' records. The operator only creates it, and
//! discovery replaces its `data`: one key per shard, whose value is the record as JSON.

/// The operator creates the ConfigMap with this key, of any value, if the hubs may have records
/// from a deleted predecessor. Discovery removes the key once it has rebuilt them from all hubs.
pub const RECORDS_LOST_KEY: &str = "records-lost";

/// Returns the key of the record of `shard`.
pub fn format_shard_key(shard: u32) -> String {
    format!("shard-{shard}.json")
}

/// Returns the shard whose record is stored under `key`, or `None` for any other key.
pub fn parse_shard_key(key: &str) -> Option<u32> {
    let shard = key.strip_prefix("shard-")?.strip_suffix(".json")?.parse().ok()?;
    (format_shard_key(shard) == key).then_some(shard)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_shard_has_exactly_one_key() {
        assert_eq!(format_shard_key(12), "shard-12.json");
        let keys = ["shard-12.json", "shard-012.json", "shard-+12.json", RECORDS_LOST_KEY];
        assert_eq!(keys.map(parse_shard_key), [Some(12), None, None, None]);
    }
}
