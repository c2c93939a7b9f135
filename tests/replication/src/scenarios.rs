//! Checks `nsq_replication::Replica` in every reachable state of a bounded cluster.
//!
//! The model is the replica's environment: the arbiter, the network, the disks and the clients. It
//! has no clock, so any timeout may expire at any step. It does not cover leases or real files.

mod action;
mod arbiter;
mod cluster;
mod config;
mod hub;
mod model;
mod write_set;

use nsq_peer::Placement;
use stateright::{Checker, HasDiscoveries, Model};

use crate::config::{Budget, Config, InjectedBug};
use crate::model::{
    COMMIT_AFTER_FAILOVER, EXPANSION, FAILOVER, IN_SYNC_DURABILITY, RETIREMENT, SAFETY_PROPERTIES,
    SHRINK,
};

/// What a check must reach when it allows a write, a timeout and two records.
const ALL_TRANSITIONS: &[&str] = &[SHRINK, EXPANSION, FAILOVER, COMMIT_AFTER_FAILOVER];

/// The bounds from which each check differs in a few fields.
const BASE: Budget = Budget { writes: 1, records: 2, failures: 1, timeouts: Some(1) };

/// Visits every state of `config`, which must be safe and include each of `expected_examples`.
fn check_exhaustively(config: Config, expected_examples: &[&'static str]) {
    let checker = config.checker().finish_when(HasDiscoveries::AnyFailures).spawn_bfs().join();
    println!("{} states, depth {}: {config:?}", checker.unique_state_count(), checker.max_depth());
    let discoveries = checker.discoveries();
    for name in SAFETY_PROPERTIES {
        let actions = discoveries.get(name).map(|path| path.clone().into_actions());
        assert_eq!(actions, None, "counterexample to \"{name}\"");
    }
    for name in expected_examples {
        assert!(discoveries.contains_key(name), "no state in which \"{name}\"");
    }
}

fn create_reduced_config(hub_count: u32, budget: Budget) -> Config {
    Config { is_reduced: true, ..Config::new(hub_count, budget) }
}

/// Returns bounds that expose each injected bug.
fn create_two_write_config() -> Config {
    create_reduced_config(2, Budget { writes: 2, timeouts: Some(2), ..BASE })
}

fn create_scaling_config(old_hub_count: u32, hub_count: u32, budget: Budget) -> Config {
    let next_placement = Some(Placement { revision: 2, hub_count, replication_factor: hub_count });
    Config { next_placement, ..create_reduced_config(old_hub_count, budget) }
}

#[test]
fn each_injected_bug_loses_an_acknowledged_write() {
    for bug in [
        InjectedBug::OrdinalAsReplicaId,
        InjectedBug::RetryAfterConflict,
        InjectedBug::WaitSetNotStored,
        InjectedBug::EarlyWaitSetShrink,
        InjectedBug::LateWaitSetExpansion,
        InjectedBug::NoFencing,
        InjectedBug::ReconcileByLength,
        InjectedBug::AckBeforeFsync,
        InjectedBug::ExpandWhileBehind,
    ] {
        let config = Config { injected_bug: Some(bug), ..create_two_write_config() };
        let goal = HasDiscoveries::AnyOf([IN_SYNC_DURABILITY].into());
        let checker = config.checker().finish_when(goal).spawn_bfs().join();
        let path = checker.discovery(IN_SYNC_DURABILITY);
        let actions = path.unwrap_or_else(|| panic!("{bug:?} is not detected")).into_actions();
        println!("{bug:?}: {actions:?}");
    }
}

/// The control of the test above: the same bounds without a bug.
#[test]
fn two_hubs_are_safe_with_two_writes() {
    check_exhaustively(create_two_write_config(), ALL_TRANSITIONS);
}

#[test]
fn two_hubs_are_safe_with_unlimited_timeouts() {
    check_exhaustively(Config::new(2, Budget { timeouts: None, ..BASE }), ALL_TRANSITIONS);
}

#[test]
fn two_hubs_are_safe_with_two_failures() {
    check_exhaustively(Config::new(2, Budget { failures: 2, ..BASE }), ALL_TRANSITIONS);
}

#[test]
fn two_hubs_are_safe_from_bootstrap() {
    let config = Config::new(2, Budget { records: 3, ..BASE });
    check_exhaustively(Config { starts_in_sync: false, ..config }, ALL_TRANSITIONS);
}

#[test]
fn two_hubs_retire_safely() {
    check_exhaustively(Config { may_retire: true, ..Config::new(2, BASE) }, &[RETIREMENT]);
}

#[test]
fn three_hubs_are_safe_with_a_failure_and_a_timeout() {
    check_exhaustively(create_reduced_config(3, BASE), ALL_TRANSITIONS);
}

#[test]
fn three_hubs_are_safe_with_two_timeouts() {
    let budget = Budget { failures: 0, timeouts: Some(2), ..BASE };
    check_exhaustively(create_reduced_config(3, budget), ALL_TRANSITIONS);
}

#[test]
fn three_hubs_are_safe_with_delayed_acks() {
    check_exhaustively(Config::new(3, Budget { failures: 0, ..BASE }), ALL_TRANSITIONS);
}

#[test]
fn three_hubs_are_safe_from_bootstrap() {
    let config = create_reduced_config(3, Budget { records: 3, timeouts: Some(0), ..BASE });
    check_exhaustively(Config { starts_in_sync: false, ..config }, &[EXPANSION]);
}

#[test]
fn scale_up_is_safe() {
    let config = create_scaling_config(2, 3, Budget { failures: 0, ..BASE });
    check_exhaustively(config, ALL_TRANSITIONS);
}

#[test]
fn scale_down_is_safe() {
    let config = create_scaling_config(3, 2, Budget { failures: 0, ..BASE });
    check_exhaustively(config, ALL_TRANSITIONS);
}

#[test]
#[ignore = "takes minutes"]
fn higher_bounds_are_safe() {
    for config in [
        create_reduced_config(2, Budget { writes: 2, records: 3, failures: 2, ..BASE }),
        create_reduced_config(2, Budget { records: 4, timeouts: Some(2), ..BASE }),
        Config::new(3, BASE),
        create_reduced_config(3, Budget { writes: 2, ..BASE }),
        create_reduced_config(3, Budget { records: 3, failures: 0, timeouts: Some(2), ..BASE }),
        create_scaling_config(3, 2, BASE),
    ] {
        check_exhaustively(config, ALL_TRANSITIONS);
    }
}
