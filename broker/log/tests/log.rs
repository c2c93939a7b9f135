//! Recovery of logs and journals from torn, corrupt and reused files, and quota sharing.

use std::sync::Arc;

use nsq_log::{AppendError, Directory, Journal, Log, Position, Quota, QuotaPolicy};

const SEGMENT_BYTES: u32 = 1000;
const FIRST_FILE: &str = "0000000001.log";

/// Header and payload.
const RECORD_BYTES: u64 = 16 + 30;

fn open_log(directory: &Directory, checkpoint_end: Position) -> Log {
    Log::open(directory.clone(), Arc::new(Quota::new(u64::MAX)), SEGMENT_BYTES, checkpoint_end)
        .unwrap()
}

fn append_record(log: &mut Log, tag: u8) -> Result<Position, AppendError> {
    log.append(RECORD_BYTES as usize, QuotaPolicy::Enforce, |records| {
        _ = records.push(|buffer| buffer.extend([tag; 30]))
    })
}

fn read_tags(log: &mut Log) -> Vec<u8> {
    let (mut tags, mut position) = (Vec::new(), Position::default());
    while let Some(record) = log.read_from(position).unwrap() {
        assert_eq!(record.payload, [record.payload[0]; 30]);
        tags.push(record.payload[0]);
        position = record.end();
    }
    tags
}

fn create_log_directory(record_count: u8) -> (Directory, Position) {
    let directory = Directory::in_memory();
    let mut log = open_log(&directory, Position::default());
    (0..record_count).for_each(|tag| _ = append_record(&mut log, tag).unwrap());
    (directory, log.end())
}

#[test]
fn torn_tail_is_truncated_to_complete_records() {
    for len in 0..=5 * RECORD_BYTES {
        let (directory, _) = create_log_directory(5);
        directory.open(FIRST_FILE).unwrap().truncate(len).unwrap();
        let mut log = open_log(&directory, Position::default());
        append_record(&mut log, 9).unwrap();
        let complete_count = (len / RECORD_BYTES) as u8;
        assert_eq!(
            read_tags(&mut open_log(&directory, Position::default())),
            (0..complete_count).chain([9]).collect::<Vec<_>>()
        );
    }
}

#[test]
fn bit_flip_loses_one_record_and_keeps_the_file() {
    for offset in 0..5 * RECORD_BYTES {
        let (directory, end) = create_log_directory(5);
        let byte = directory.read(FIRST_FILE).unwrap().unwrap()[offset as usize];
        directory.open(FIRST_FILE).unwrap().write_at(&[byte ^ 1 << (offset % 8)], offset).unwrap();
        let mut log = open_log(&directory, end);
        let corrupt_tag = (offset / RECORD_BYTES) as u8;
        assert_eq!(
            read_tags(&mut log),
            (0..5).filter(|tag| *tag != corrupt_tag).collect::<Vec<_>>()
        );
        log.free_segment(1);
        assert_eq!(
            directory.list_entries().unwrap(),
            [("0000000001.damaged".to_owned(), 5 * RECORD_BYTES)]
        );
    }
}

#[test]
fn reused_file_yields_no_stale_records() {
    let directory = Directory::in_memory();
    let mut log = open_log(&directory, Position::default());
    (0..42).for_each(|tag| _ = append_record(&mut log, tag).unwrap());
    log.free_segment(1);
    assert_eq!(append_record(&mut log, 42).unwrap(), Position::start_of(3));
    assert_eq!(
        directory.list_entries().unwrap()[1],
        ("0000000003.log".to_owned(), 21 * RECORD_BYTES)
    );
    assert_eq!(
        read_tags(&mut open_log(&directory, Position::default())),
        (21..=42).collect::<Vec<_>>()
    );
}

#[test]
fn one_log_cannot_use_the_entire_quota() {
    let quota = Arc::new(Quota::new(10_000));
    let fill_log = || {
        let mut log =
            Log::open(Directory::in_memory(), quota.clone(), SEGMENT_BYTES, Position::default())
                .unwrap();
        while append_record(&mut log, 0).is_ok() {}
        log
    };
    let (first, second) = (fill_log(), fill_log());
    assert!((7900..8100).contains(&first.used_bytes()) && second.used_bytes() > 1500);
    drop((first, second));
    assert_eq!(quota.used(), 0);
}

#[test]
fn torn_snapshot_falls_back_to_the_previous_file() {
    let directory = Directory::in_memory();
    let reopen = || {
        let mut entries = Vec::new();
        let replay = |entry: &[u8]| {
            entries.push(entry[0]);
            Ok(())
        };
        (Journal::open(directory.clone(), SEGMENT_BYTES, replay).unwrap(), entries)
    };
    let (mut journal, _) = reopen();
    (1..=3).for_each(|tag| journal.append(|buffer| buffer.push(tag)).unwrap());
    let (mut journal, entries) = reopen();
    assert_eq!(entries, [1, 2, 3]);
    journal.append(|buffer| buffer.push(4)).unwrap();
    assert_eq!(reopen().1, [4]);
    directory.open("0000000002.state").unwrap().truncate(10).unwrap();
    assert_eq!(reopen().1, [1, 2, 3]);
}

/// Returns a log with large segments in which each of `record_count` records was flushed.
fn create_flushed_log(directory: &Directory, quota_bytes: u64, record_count: u8) -> Log {
    let quota = Arc::new(Quota::new(quota_bytes));
    let mut log = Log::open(directory.clone(), quota, 1 << 20, Position::default()).unwrap();
    for tag in 0..record_count {
        append_record(&mut log, tag).unwrap();
        log.begin_flush(|_| false).run().unwrap();
        log.end_flush(log.end());
    }
    log
}

fn get_first_file_size(directory: &Directory) -> u64 {
    directory.open(FIRST_FILE).unwrap().size().unwrap()
}

#[test]
fn only_frequent_flushes_within_the_quota_preallocate() {
    let preallocated_bytes = 16 * RECORD_BYTES + (64 << 10);
    for (quota_bytes, record_count, expected_size) in [
        (u64::MAX, 15, 15 * RECORD_BYTES),
        (u64::MAX, 16, preallocated_bytes),
        (u64::MAX, 200, preallocated_bytes),
        (1 << 20, 200, 200 * RECORD_BYTES),
    ] {
        let directory = Directory::in_memory();
        let log = create_flushed_log(&directory, quota_bytes, record_count);
        assert_eq!(get_first_file_size(&directory), expected_size, "{record_count} records");
        assert_eq!(log.used_bytes(), u64::from(record_count) * RECORD_BYTES);
    }
}

#[test]
fn preallocated_zeros_are_truncated_when_idle_and_after_a_crash() {
    for is_crash in [false, true] {
        let directory = Directory::in_memory();
        let mut log = create_flushed_log(&directory, u64::MAX, 20);
        if is_crash {
            log = open_log(&directory, Position::default());
        } else {
            (0..2).for_each(|_| log.trim_idle_resources());
            assert!(log.begin_flush(|_| false).has_writes(), "the truncation must be fsynced");
        }
        assert_eq!(get_first_file_size(&directory), 20 * RECORD_BYTES);
        assert_eq!(read_tags(&mut log), Vec::from_iter(0..20));
    }
}
