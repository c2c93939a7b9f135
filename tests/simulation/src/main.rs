//! Runs real brokers on a simulated network, clock and disk, under seeded faults.
//!
//! `SEEDS=1000` or `SEEDS=500..1000` selects the seeds of each scenario, and `SEED=7` runs one and
//! prints its trace. A seed replays only with `RUSTFLAGS="--cfg tokio_unstable"`, since Tokio
//! otherwise wakes some tasks in an order that cannot be seeded.

#![allow(unexpected_cfgs, reason = "tokio_unstable is set through RUSTFLAGS")]

mod broker;
mod cluster;
mod consumer;
mod delivery_monitor;
mod discovery;
mod network;
mod node;
mod process;
mod producer;
mod runner;
mod scenarios {
    mod disk_errors;
    mod faulty_leader;
    mod handoff;
    mod health;
    mod replication;
}
mod shared_state;
mod verifier;
mod wire;
