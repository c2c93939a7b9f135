//! Builds services on an in-memory directory for unit tests.

use std::sync::Arc;

use clap::Parser;
use nsq_catalog::CatalogUpdate;
use nsq_log::{Directory, Store};
use nsq_memory::MemoryBudget;
use tokio::sync::mpsc;

use super::{CatalogService, NodeInfo, PeerSet, StorageResources, TopicRegistry, TopicStorage};
use crate::clock::Clock;
use crate::config::Options;
use crate::worker::WorkerContext;

/// A catalog service and the services around it.
pub struct Fixture {
    pub topics: Arc<TopicRegistry>,
    pub catalog: Arc<CatalogService>,
    pub peers: Arc<PeerSet>,
}

impl Fixture {
    pub fn new(flags: &str) -> Self {
        Self::open(flags, Directory::in_memory())
    }

    pub fn open(flags: &str, directory: Directory) -> Self {
        let options = parse_options(flags);
        let (node, memory) = (create_node(&options), Arc::new(MemoryBudget::unlimited()));
        let topics = Arc::new(open_registry(&options, directory));
        let lifecycle = Arc::default();
        let catalog = CatalogService::open(
            &options,
            CatalogUpdate::default(),
            node.clone(),
            lifecycle,
            topics.clone(),
            memory,
        )
        .unwrap();
        let peers = Arc::new(PeerSet::new(node, catalog.clone(), topics.clone()));
        Self { topics, catalog, peers }
    }
}

/// Parses `flags`, and adds those that `--role` requires. Nothing uses their values.
pub fn parse_options(flags: &str) -> Options {
    let required_flags =
        if flags.contains("--role") { "--hubs=127.0.0.1:0 --link-credentials=unused" } else { "" };
    Options::try_parse_from(format!("nsqd {flags} {required_flags}").split_whitespace()).unwrap()
}

pub fn create_node(options: &Options) -> Arc<NodeInfo> {
    Arc::new(NodeInfo::new(options, "host-0".to_owned(), Clock::system()).unwrap())
}

pub fn create_registry() -> TopicRegistry {
    open_registry(&parse_options(""), Directory::in_memory())
}

fn open_registry(options: &Options, directory: Directory) -> TopicRegistry {
    let (node, memory) = (create_node(options), Arc::new(MemoryBudget::unlimited()));
    let resources = Arc::new(StorageResources::new(options, &node, memory, 0));
    let storage = TopicStorage::new(Store::open(directory).unwrap(), resources);
    let dead_letter_sender = mpsc::unbounded_channel().0;
    let context = WorkerContext {
        commit_gate: None,
        flush_scheduler: Arc::default(),
        clock: *node.clock(),
        metrics: Arc::default(),
        dead_letter_sender,
    };
    TopicRegistry::new(storage, context)
}
