//! Runs loads on our nsqd and on other servers in turn, and prints the medians side by side.

mod cloud;
mod fixture;
mod load;
mod loads;
mod measure;
mod measurement;
mod nats;
mod report;
mod run;
mod server;
mod stub;

use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};
use std::{env, fs, io};

use clap::Parser;
use clap::builder::{PossibleValue, PossibleValuesParser};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::load::{Load, LoadKind};
use crate::loads::GROUPS;
use crate::run::Runner;
use crate::server::Server;

/// Measures nsqd on loopback. Each run has a fresh broker with default settings. Needs Linux.
#[derive(Parser)]
#[command(args_override_self = true)]
struct Options {
    /// The loads to run, or groups of them [default: all]
    #[arg(value_parser = build_load_parser())]
    loads: Vec<String>,
    /// Go nsqd, which the targets refer to
    #[arg(long, value_name = "PATH")]
    peer: Option<PathBuf>,
    /// nats-server, to run alone, and as a JetStream cluster
    #[arg(long, value_name = "PATH")]
    nats: Option<PathBuf>,
    /// wrk, for HTTP /pub [default: the one on PATH, or else our generator]
    #[arg(long, value_name = "PATH")]
    wrk: Option<PathBuf>,
    /// A Python interpreter with pynsq; without it, the pynsq load is skipped
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,
    /// Measure this program instead of building ours
    #[arg(long, value_name = "PATH")]
    nsqd: Option<PathBuf>,
    /// Skip the floor server and the null server
    #[arg(long)]
    no_stubs: bool,
    /// How many runs each median is taken from
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    runs: u16,
    /// How long a run lasts
    #[arg(long, default_value = "2s", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// Start no load after this time, and report the runs so far
    #[arg(long, value_parser = humantime::parse_duration)]
    time_limit: Option<Duration>,
    /// Write the results as tables
    #[arg(long, value_name = "FILE")]
    markdown: Option<PathBuf>,
    /// Draw the gains over Go nsqd, in SVG
    #[arg(long, value_name = "FILE", requires = "peer")]
    chart: Option<PathBuf>,
}

fn build_load_parser() -> PossibleValuesParser {
    let group = |(name, loads): &'static (&str, Vec<Load>)| {
        let loads =
            loads.iter().map(|load| PossibleValue::new(load.name).help(load.format_title()));
        [PossibleValue::new(*name).help("All loads of the group listed below")]
            .into_iter()
            .chain(loads)
    };
    GROUPS.iter().flat_map(group).into()
}

impl Options {
    fn get_program(&self, server: Server) -> Option<PathBuf> {
        match server {
            Server::Ours | Server::OursLocal => self.nsqd.clone(),
            Server::Go => self.peer.clone(),
            Server::Floor | Server::Null => env::current_exe().ok().filter(|_| !self.no_stubs),
            Server::Nats | Server::JetStream | Server::JetStreamFsync => self.nats.clone(),
        }
    }

    fn is_selected(&self, group: &str, load: &Load) -> bool {
        let is_named = self.loads.iter().any(|name| name == group || name == load.name);
        (is_named || self.loads.is_empty())
            && (load.kind != LoadKind::Pynsq || self.python.is_some())
    }
}

fn main() -> io::Result<ExitCode> {
    stub::serve_if_requested()?;
    let mut options = Options::parse();
    options.nsqd.get_or_insert_with(build_nsqd);
    options.wrk = options.wrk.or_else(|| {
        env::split_paths(&env::var_os("PATH")?).map(|dir| dir.join("wrk")).find(|wrk| wrk.is_file())
    });
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    let is_success = run::run_if_requested(&options)? || run_loads(&options)?;
    Ok(if is_success { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Runs every selected load once in each round, and returns whether no run failed.
fn run_loads(options: &Options) -> io::Result<bool> {
    let loads = GROUPS.iter().flat_map(|(group, loads)| loads.iter().map(|load| (*group, load)));
    let loads = Vec::from_iter(loads.filter(|(group, load)| options.is_selected(group, load)));
    let (start, mut runner, mut results) = (Instant::now(), Runner::default(), Vec::new());
    let rounds = 1..=usize::from(options.runs);
    for (round, load) in rounds.flat_map(|round| loads.iter().map(move |(_, load)| (round, load))) {
        if options.time_limit.is_some_and(|limit| start.elapsed() > limit) {
            println!("--time-limit ended round {round} before {}", load.name);
            break;
        }
        runner.run_round(options, load, round)?;
        // Write after each load, so that an interrupted run keeps its results.
        results =
            loads.iter().filter_map(|(group, load)| runner.compute_result(group, load)).collect();
        if let Some(path) = &options.markdown {
            fs::write(path, report::render_markdown(&results, runner.failures()))?;
        }
        if let Some(path) = &options.chart {
            fs::write(path, report::render_chart(&results))?;
        }
    }
    results.iter().for_each(report::print_result);
    report::print_summary(&results, runner.failures());
    Ok(runner.failures().is_empty())
}

/// Builds nsqd as for the container image, so that a stale binary is never measured.
fn build_nsqd() -> PathBuf {
    let executable = env::current_exe().unwrap();
    let target =
        executable.ancestors().nth(2).expect("this program is in Cargo's target directory");
    let status = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/build"))
        .arg(target.join("image"))
        .args(["release", "nsqd/nsqd"])
        .env("CARGO_TARGET_DIR", target)
        .status();
    assert!(status.is_ok_and(|status| status.success()), "cannot build nsqd");
    target.join("image/nsqd")
}
