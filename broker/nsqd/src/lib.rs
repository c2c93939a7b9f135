//! The kube-nsq broker: the sockets, tasks and clocks around the topics of `nsq-queue`.
//!
//! The modules form layers, and none imports from a layer above its own:
//!
//! | Layer | Modules |
//! | --- | --- |
//! | Startup | `server`, `preflight` |
//! | Leadership | `replication`, and below it `hub` |
//! | Transports | `tcp`, `http`, `peer`, `lookupd`, `statsd`, `import`, `manifests` |
//! | Statistics | `stats` |
//! | Coordination | `host`, and below it `broker` |
//! | State | `services` |
//! | One topic | `worker` |
//! | Connection I/O | `listener`, `busy_poll`, `buffers`, `limits` |
//! | Basics | `logging`, `metrics`, `disk_io`, `clock`, `config` |

mod broker;
mod buffers;
mod busy_poll;
mod clock;
mod config;
mod disk_io;
mod host;
pub mod http;
mod hub;
pub mod import;
mod limits;
mod listener;
pub mod logging;
mod lookupd;
mod manifests;
mod metrics;
pub mod peer;
pub mod preflight;
mod replication;
mod server;
mod services;
mod stats;
mod statsd;
pub mod tcp;
mod worker;

pub use broker::Broker;
pub use clock::Clock;
pub use config::Options;
pub use host::Host;
pub use hub::Hub;
pub use listener::{Duplex, Stream};
pub use replication::run_replication;
pub use server::run_server;
pub use services::{ReplicationEvent, ReplicationPort, UnsentMessages};
pub use worker::{CommitGate, LeadershipLost, SingleReplicaGate};
