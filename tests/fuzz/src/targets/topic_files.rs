//! The input's parts become records with valid checksums: checkpoints if they start with `S`, and
//! otherwise blocks of the segment numbered by their first byte. The topic must either fail to open
//! or work normally.

use std::collections::BTreeMap;

use nsq_log::Directory;
use nsq_protocol::Bodies;

use super::records::{push_record, write_segment};
use crate::fixture::Fixture;
use crate::input::split_parts;

/// Opens a topic from the records, publishes, consumes and reopens it.
pub fn check(input: &[u8]) {
    let mut files = BTreeMap::<_, Vec<u8>>::new();
    for (kind, payload) in split_parts(input).into_iter().filter_map(<[u8]>::split_first) {
        let name = if *kind == b'S' { (1, "state") } else { (u32::from(kind % 8), "log") };
        push_record(files.entry(name).or_default(), name.0, payload);
    }
    let directory = Directory::in_memory();
    files.iter().for_each(|((number, extension), file)| {
        write_segment(&directory, *number, extension, file)
    });

    let Ok(mut fixture) = Fixture::open(&directory) else { return };
    fixture.topic.collect_stats();
    fixture.topic.publish(&[Bodies(b"\0\0\0\x03new")], 0, fixture.now).unwrap();
    fixture.consume();
    fixture.topic.collect_stats();
    Fixture::open(&directory).expect("cannot reopen the topic from its own files").consume();
}
