//! Runs `nsqctl` as its users do, against brokers on loopback.

mod administration;
mod client;
mod drain;
mod go_flags;
mod publishing;
mod replication;
mod secrets;
mod support;
mod to_file;
mod to_http;
