//! Every test here needs a Kubernetes cluster, and is ignored without `--ignored`.
//!
//! Tests start in the order of their names. Those in `shared` run concurrently, and those in
//! `whole_cluster` run exclusively. CI skips the tests with `long` in their name, and `run` skips
//! those in `on_request` unless they are named.

mod failover_load;
mod load;

mod on_request {
    mod benchmark;
    mod many_declarations;
    mod many_pods;
    mod measurement;
    mod soak;
    mod start_delay;
}

mod shared {
    mod access;
    mod administration;
    mod clients;
    mod diagnosis;
    mod discovery;
    mod gitops;
    mod home_hubs;
    mod hubs;
    mod image;
    mod jobs;
    mod large_declarations;
    mod long;
    mod member_users;
    mod members;
    mod migration;
    mod monitoring;
    mod nsqctl;
    mod ownership;
    mod platform;
    mod pod_termination;
    mod prefetch;
    mod quick_start;
    mod replication;
    mod resources;
    mod rollouts;
    mod settings;
    mod tenancy;
    mod ui;
    mod unsent_messages;
    mod volumes;
    mod webhook;
}

mod whole_cluster {
    mod certificates;
    mod chart;
    mod delivery_control;
    mod disk_pressure;
    mod failover;
    mod first_channels;
    mod install_script;
    mod latency;
    mod nodes;
    mod operator;
    mod upgrade;
}
