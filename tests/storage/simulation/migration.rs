//! Interrupts the migration of a hub's data directory to format 2 at every disk operation.

use std::sync::Arc;

use nsq_log::{Directory, OpenError, Store};
use nsq_storage_tests::{DiskOperation, FaultyDisk};

const ORDINAL: u32 = 2;
const TOPICS: [&str; 2] = ["Emails.dead", "orders"];
const CATALOG_FILE: &str = "catalog.json";
const SEGMENT_FILE: &str = "0000000001.log";

/// Several sectors long, so that a copy can be torn.
const CATALOG: &[u8] = &[b'c'; 300];

fn get_root(disk: &FaultyDisk) -> Directory {
    Directory::new(Arc::new(disk.clone()), "data")
}

fn create_format_1(seed: u64) -> FaultyDisk {
    let disk = FaultyDisk::new(seed, None);
    let store = Store::open(get_root(&disk)).unwrap();
    store.root().replace(CATALOG_FILE, CATALOG).unwrap();
    for topic in TOPICS {
        let directory = store.open_topic_directory(topic).unwrap();
        directory.replace(SEGMENT_FILE, topic.as_bytes()).unwrap();
        directory.sync_parent().unwrap();
    }
    disk
}

fn assert_has_all_data(store: &Store) {
    assert_eq!(store.list_topic_names().unwrap(), TOPICS);
    assert_eq!(store.root().read(CATALOG_FILE).unwrap().unwrap(), CATALOG);
    for topic in TOPICS {
        let segment = store.open_topic_directory(topic).unwrap().read(SEGMENT_FILE).unwrap();
        assert_eq!(segment.unwrap(), topic.as_bytes());
    }
}

/// Asserts that a broker that knows only format 1 either finds all data or rejects the directory.
fn assert_format_1_is_complete_or_rejected(disk: &FaultyDisk) {
    match Store::open(get_root(disk)) {
        Ok(store) => assert_has_all_data(&store),
        Err(error) => assert!(matches!(error, OpenError::HubDirectory(_)), "{error}"),
    }
}

/// Completes the migration, and asserts that its result survives a power loss.
fn assert_migration_completes(disk: &FaultyDisk) {
    let store = Store::open_hub(get_root(disk), ORDINAL).unwrap();
    store.open_topic_directory("local").unwrap().sync_parent().unwrap();
    disk.cut_power();
    assert!(matches!(Store::open(get_root(disk)), Err(OpenError::HubDirectory(_))));

    let store = Store::open_hub(get_root(disk), ORDINAL).unwrap();
    assert_eq!(store.list_topic_names().unwrap(), ["local"]);
    assert_eq!(store.list_shards().unwrap(), [ORDINAL]);
    assert_has_all_data(&Store::open_shard(store.shard_directory(ORDINAL).child("data")).unwrap());
}

/// Kills a hub's start after `operation_count` operations. Returns false if it ended before that.
fn interrupt_start(disk: &FaultyDisk, operation_count: u64, cuts_power: bool) -> bool {
    disk.kill_after(operation_count);
    let result = Store::open_hub(get_root(disk), ORDINAL);
    let is_killed = disk.is_process_killed();
    assert!(is_killed || result.is_ok(), "{result:?}");
    disk.cancel_kill();
    if cuts_power {
        disk.cut_power();
    }
    is_killed
}

#[test]
fn migration_survives_two_interruptions_at_any_operations() {
    let disk = create_format_1(0);
    let old_count = disk.stats().operation_count;
    Store::open_hub(get_root(&disk), ORDINAL).unwrap();
    let max_count = disk.stats().operation_count - old_count;
    let pairs = (0..=max_count).flat_map(|first| (0..=max_count).map(move |next| [first, next]));
    for (index, operation_counts) in pairs.enumerate() {
        // The two lowest bits select which of the interruptions are power losses.
        for variant in 0..16 {
            println!("interruptions after {operation_counts:?} operations, variant {variant}");
            let disk = create_format_1(16 * index as u64 + variant);
            for (bit, operation_count) in operation_counts.into_iter().enumerate() {
                interrupt_start(&disk, operation_count, variant >> bit & 1 == 1);
                assert_format_1_is_complete_or_rejected(&disk);
            }
            assert_migration_completes(&disk);
        }
    }
}

#[test]
fn migration_survives_failed_operations() {
    use DiskOperation::{Open, Other, Read, Sync, Write};
    for seed in 0..1000 {
        println!("seed {seed}");
        let disk = create_format_1(seed);
        for operation in [Open, Other, Read, Sync, Write] {
            disk.set_failure_rate(operation, 0.05);
        }
        while Store::open_hub(get_root(&disk), ORDINAL).is_err() {}
        disk.clear_faults();
        assert_migration_completes(&disk);
    }
}

#[test]
fn interrupted_first_start_creates_no_shard() {
    for operation_count in 0.. {
        let mut is_killed = false;
        for seed in 0..16 {
            let disk = FaultyDisk::new(seed, None);
            is_killed = interrupt_start(&disk, operation_count, seed > 0);
            let store = Store::open_hub(get_root(&disk), ORDINAL).unwrap();
            assert_eq!(store.list_shards().unwrap(), [0; 0], "{operation_count}, seed {seed}");
        }
        if !is_killed {
            break;
        }
    }
}
