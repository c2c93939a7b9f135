//! Performs each run in a child process, so that a failure loses no other result, and collects the
//! measurements.

use std::process::Command;
use std::time::Instant;
use std::{env, fs, io, panic};

use rustix::process::{Pid, Signal, kill_process};

use crate::load::Load;
use crate::measurement::{LoadResult, Measurements, compute_medians};
use crate::server::Server;
use crate::{Options, loads, measure};

/// The environment variable that holds a child's load name and server name.
const RUN_VARIABLE: &str = "NSQ_BENCH_RUN";
/// The file in a child's temporary directory to which it writes its measurements.
const RESULT_FILE_NAME: &str = "measurements.json";
const LOG_TAIL_LINE_COUNT: usize = 20;

/// The runs of one server on one load. Loads that differ only in our setup share a peer's series.
struct Series {
    server: Server,
    load: Load,
    runs: Vec<Measurements>,
    has_failed: bool,
}

/// All measurements so far.
#[derive(Default)]
pub struct Runner {
    series: Vec<Series>,
    failures: Vec<String>,
}

impl Runner {
    /// Runs `load` on each server that has fewer than `round` runs of it, and has not failed it.
    pub fn run_round(&mut self, options: &Options, load: &Load, round: usize) -> io::Result<()> {
        for server in Server::ALL.into_iter().filter(|item| options.get_program(*item).is_some()) {
            let Some(adapted_load) = server.adapt_load(*load) else { continue };
            let index = self.find_series(server, load).unwrap_or_else(|| {
                let (load, runs) = (adapted_load, Vec::new());
                self.series.push(Series { server, load, runs, has_failed: false });
                self.series.len() - 1
            });
            let series = &mut self.series[index];
            if series.has_failed || series.runs.len() >= if load.runs_once() { 1 } else { round } {
                continue;
            }
            let (start, description) = (Instant::now(), format!("{} on {server}", load.name));
            let measurements = spawn_run(options, server, load)?;
            series.has_failed = measurements.is_none();
            let outcome = if series.has_failed { "FAILED" } else { "ran" };
            eprintln!("round {round}: {description} {outcome} in {:.1?}", start.elapsed());
            series.runs.extend(measurements);
            self.failures.extend(series.has_failed.then_some(description));
        }
        Ok(())
    }

    fn find_series(&self, server: Server, load: &Load) -> Option<usize> {
        let load = server.adapt_load(*load)?;
        (self.series.iter())
            .position(|series| series.server == server && series.load.is_equivalent(&load))
    }

    /// Returns the medians of `load`, unless our nsqd has no result or has failed a run.
    pub fn compute_result(&self, group: &'static str, load: &'static Load) -> Option<LoadResult> {
        let servers = Vec::from_iter(Server::ALL.into_iter().filter_map(|server| {
            let series = &self.series[self.find_series(server, load)?];
            (!series.has_failed).then(|| (server, compute_medians(&series.runs)))
        }));
        (servers.first()?.0 == Server::Ours).then_some(LoadResult { group, load, servers })
    }

    /// Returns the load and server names of each failed run.
    pub fn failures(&self) -> &[String] {
        &self.failures
    }
}

/// Returns `None` if the child fails, after printing the logs that it left behind.
fn spawn_run(options: &Options, server: Server, load: &Load) -> io::Result<Option<Measurements>> {
    let directory = tempfile::tempdir()?;
    Command::new(env::current_exe()?)
        .args(options.nsqd.iter().flat_map(|path| ["--nsqd".as_ref(), path.as_os_str()]))
        .args(env::args_os().skip(1))
        .env(RUN_VARIABLE, format!("{} {server}", load.name))
        .env("TMPDIR", directory.path())
        .status()?;
    if let Ok(json) = fs::read(directory.path().join(RESULT_FILE_NAME)) {
        return Ok(serde_json::from_slice(&json).inspect_err(|error| eprintln!("{error}")).ok());
    }
    for entry in fs::read_dir(&directory)? {
        if let Ok(log) = fs::read_to_string(entry?.path().join("log")) {
            let lines = Vec::from_iter(log.lines());
            let tail = lines[lines.len().saturating_sub(LOG_TAIL_LINE_COUNT)..].join("\n");
            eprintln!("--- last log lines of a server\n{tail}");
        }
    }
    Ok(None)
}

/// Performs one run, if this process is a child of a [`Runner`]. Returns whether it is.
pub fn run_if_requested(options: &Options) -> io::Result<bool> {
    let Ok(request) = env::var(RUN_VARIABLE) else { return Ok(false) };
    let (server, load) = (loads::list_loads())
        .flat_map(|load| Server::ALL.map(|server| (server, load)))
        .find(|(server, load)| request == format!("{} {server}", load.name))
        .and_then(|(server, load)| Some((server, server.adapt_load(*load)?)))
        .ok_or_else(|| io::Error::other(format!("{RUN_VARIABLE} names no run: {request:?}")))?;
    kill_servers_on_panic();
    let measurements = measure::run(options, server, load);
    fs::write(env::temp_dir().join(RESULT_FILE_NAME), serde_json::to_vec(&measurements)?)?;
    Ok(true)
}

/// Kills child processes on a panic, because a release build aborts without running destructors.
fn kill_servers_on_panic() {
    let (report, pid) = (panic::take_hook(), std::process::id());
    panic::set_hook(Box::new(move |panic| {
        report(panic);
        let children = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children"));
        let children = children.unwrap_or_default();
        let pids = children.split_whitespace().filter_map(|pid| Pid::from_raw(pid.parse().ok()?));
        pids.for_each(|pid| _ = kill_process(pid, Signal::KILL));
    }));
}
