//! The input's parts are Go nsqd's files: `nsqd.dat`, a channel's read position, and its message
//! files. The channel receives exactly what a reference parser finds, even after a repeated import.

use std::fs;
use std::sync::{Arc, LazyLock};

use nsq_log::{Directory, RealDisk};
use nsq_protocol::MessageId;
use nsqd::Options;

use crate::broker::{consume_messages, parse_options, with_broker};
use crate::input::{split_parts, take_length_prefixed};

static OPTIONS: LazyLock<Options> = LazyLock::new(|| parse_options(""));

/// Imports the files twice and compares the deliveries with the reference parser's result.
pub fn check(input: &[u8]) {
    let [metadata, position, ref files @ ..] = split_parts(input)[..] else { return };
    let temp_directory = tempfile::tempdir().unwrap();
    let write_file =
        |name: &str, bytes| fs::write(temp_directory.path().join(name), bytes).unwrap();
    write_file("nsqd.dat", metadata);
    write_file("t:c.diskqueue.meta.dat", position);
    for (number, file) in files.iter().enumerate() {
        write_file(&format!("t:c.diskqueue.{number:06}.dat"), file);
    }

    let directory = Directory::new(Arc::new(RealDisk), temp_directory.path());
    with_broker(&OPTIONS, async |broker| {
        for _ in 0..2 {
            if let Err(error) = nsqd::import::import_go_data(&broker, &directory).await {
                return assert_eq!(error.to_string(), "nsqd.dat is corrupt", "{error:#}");
            }
        }
        let may_be_paused = memchr::memmem::find(metadata, b"true").is_some();
        let actual = consume_messages(&broker).await;
        assert!(
            actual == parse_unread_messages(position, files)
                || (may_be_paused && actual.is_empty())
        );
    });
}

/// The reference parser: returns the unread messages of each file up to its first invalid one.
fn parse_unread_messages(position: &[u8], files: &[&[u8]]) -> Vec<Vec<u8>> {
    let parse_position = || -> Option<(u64, u64)> {
        let (file, offset) = str::from_utf8(position).ok()?.lines().nth(1)?.split_once(',')?;
        file.parse().ok().zip(offset.parse().ok())
    };
    let (first_file_number, offset) = parse_position().unwrap_or_default();
    let mut messages = Vec::new();
    for (number, file) in (0..).zip(files).filter(|(number, _)| *number >= first_file_number) {
        let mut rest = file
            .get(if number == first_file_number { offset as usize } else { 0 }..)
            .unwrap_or(&[]);
        while let Some(message) =
            take_length_prefixed(&mut rest).filter(|message| message.len() > 26)
            && let Some(id) = MessageId::from_hex(message[10..26].try_into().unwrap())
            && i64::try_from(id.0).is_ok()
        {
            let attempts = u16::from_be_bytes([message[8], message[9]]).saturating_add(1);
            messages.push([&message[..8], &attempts.to_be_bytes(), &message[10..]].concat());
        }
    }
    messages
}
