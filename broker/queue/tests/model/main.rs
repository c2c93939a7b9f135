//! Seeded tests of one topic against simple models, with a virtual clock and simulated restarts.
//!
//! `SEEDS=1000` runs more seeds of each test, and `SEED=7` replays one.

mod backoff;
mod clocks;
mod deduplication;
mod delays;
mod delivery;
mod direct_delivery;
mod edits;
mod failures;
mod fixture;
mod flow_limits;
mod link;
mod ordering;
mod prefetch;
mod priority;
mod redrive;
mod replication;
mod retries;

fn for_each_seed(default_count: u64, run: impl Fn(u64)) {
    let read_env_number =
        |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    for seed in read_env_number("SEED")
        .map_or(0..read_env_number("SEEDS").unwrap_or(default_count), |seed| seed..seed + 1)
    {
        println!("SEED={seed}");
        run(seed);
    }
}
