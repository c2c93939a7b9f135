//! A fuzz target for each of the broker's parsers. A target accepts arbitrary bytes and panics if
//! it detects a bug.

mod broker;
mod input;
mod targets {
    pub mod commands;
    pub mod compression;
    pub mod connection;
    pub mod frames;
    pub mod go_files;
    pub mod handoff;
    pub mod http_batch;
    pub mod http_requests;
    pub mod link;
    pub mod mirror;
    pub mod pointer;
    pub mod records;
    pub mod topic_files;
}
mod fixture;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use targets::*;

/// Limits the heap to 512 MiB, so that allocating by an unchecked input length aborts the process.
pub fn limit_memory() {
    let limit = Rlimit { current: Some(512 << 20), ..getrlimit(Resource::Data) };
    if cfg!(target_os = "linux") {
        setrlimit(Resource::Data, limit).unwrap();
    }
}

/// A function that checks one input.
pub type Target = fn(&[u8]);

/// All targets by name. Each has a directory of the same name in `inputs/`.
pub const TARGETS: &[(&str, Target)] = &[
    ("commands", commands::check),
    ("connection", connection::check),
    ("deflate", compression::check_deflate),
    ("frames", frames::check),
    ("go-files", go_files::check),
    ("http-batch", http_batch::check),
    ("http-requests", http_requests::check),
    ("identify", connection::check_identify),
    ("link-to-hub", link::check_hub),
    ("link-to-sidecar", link::check_sidecar),
    ("handoff", handoff::check),
    ("mirror", mirror::check),
    ("pointer", pointer::check),
    ("records", records::check),
    ("snappy", compression::check_snappy),
    ("topic-files", topic_files::check),
];

#[test]
fn saved_inputs_pass() {
    limit_memory();
    for (name, target) in TARGETS {
        let directory = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("inputs").join(name);
        for entry in directory.read_dir().expect(name) {
            let path = entry.unwrap().path();
            println!("{}", path.display());
            target(&std::fs::read(path).unwrap());
        }
    }
}
