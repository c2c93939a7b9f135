//! Runs one topic on a faulty disk and checks it against a model of `docs/guarantees.md`.
//!
//! `SEEDS=1000` runs more seeds, and `SEED=7` replays one with a full trace.

mod broker;
mod corruption;
mod migration;
mod model;
mod sidecar;
mod simulation;

use std::panic::catch_unwind;

use nsq_storage_tests::{DiskBug, DiskOperation};
use simulation::{InjectedBug, RunSummary, run};

fn read_env_number(variable: &str) -> Option<u64> {
    std::env::var(variable).ok().map(|text| text.parse().expect(variable))
}

#[test]
fn all_guarantees_hold() {
    if let Some(seed) = read_env_number("SEED") {
        let subscriber =
            tracing_subscriber::fmt().without_time().with_max_level(tracing::Level::TRACE);
        let subscriber = subscriber.with_target(false).with_test_writer().finish();
        return tracing::subscriber::with_default(subscriber, || _ = run(seed, None));
    }
    let is_failing = |seed: &u64| {
        catch_unwind(|| run(*seed, None)).inspect_err(|_| println!("SEED={seed}")).is_err()
    };
    let failed_seeds: Vec<_> =
        (0..read_env_number("SEEDS").unwrap_or(300)).filter(is_failing).take(100).collect();
    assert_eq!(failed_seeds, [0; 0], "these seeds failed");
}

#[test]
fn runs_are_deterministic() {
    (0..10).for_each(|seed| assert_eq!(run(seed, None), run(seed, None)));
}

#[test]
fn most_seeds_cover_segment_reuse_and_compaction() {
    let runs: Vec<_> = (0..40).map(|seed| run(seed, None)).collect();
    let count_runs = |predicate: fn(&RunSummary) -> bool| {
        runs.iter().filter(|summary| predicate(summary)).count()
    };
    let reused = count_runs(|summary| summary.disk.renamed_extensions.contains("log"));
    let relocated = count_runs(|summary| summary.has_relocated);
    let compacted = count_runs(|summary| summary.disk.removed_extensions.contains("state"));
    println!(
        "of {} runs, {reused} reused a segment, {relocated} relocated messages, {compacted} compacted the journal",
        runs.len()
    );
    assert!(reused.min(relocated).min(compacted) > runs.len() / 2);
}

#[test]
fn injected_bugs_are_detected() {
    let bugs = [
        DiskBug::NoSync(".log"),
        DiskBug::NoSync(".state"),
        DiskBug::NoSync(broker::TOPIC_DIRECTORY),
        DiskBug::NoSync("topics"),
        DiskBug::NoSync("data"),
        DiskBug::IgnoredFailure(DiskOperation::Sync),
        DiskBug::IgnoredFailure(DiskOperation::Write),
        DiskBug::IgnoredFailure(DiskOperation::Read),
        DiskBug::NoRemoval(".spare"),
        DiskBug::NoRemoval(".state"),
    ];
    for bug in bugs.map(InjectedBug::Disk).into_iter().chain([InjectedBug::NoChecksum]) {
        let is_detected = |seed: &u64| catch_unwind(|| run(*seed, Some(bug))).is_err();
        let seed = (0..1000)
            .find(is_detected)
            .unwrap_or_else(|| panic!("{bug:?} was not detected in 1000 seeds"));
        run(seed, None);
        println!("detected after {} seeds: {bug:?}", seed + 1);
    }
}
