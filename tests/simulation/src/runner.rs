//! Runs a scenario for a range of seeds, and records each run's trace.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;
use std::{env, fmt, io};

use tracing::Level;
use tracing_subscriber::fmt::format::Writer;

use crate::process::{get_current_node, get_elapsed_time};

thread_local! {
    static TRACE: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
    static HAS_PANICKED: Cell<bool> = const { Cell::new(false) };
}

/// The result of one run.
#[derive(Debug, PartialEq, Eq)]
pub struct RunResult {
    pub has_passed: bool,
    /// The logs of all processes, and the message of each panic.
    pub trace: String,
}

/// Runs `scenario` for the seeds that the environment selects, by default `0..default_count`. Prints
/// the trace of the first that fails.
pub fn for_each_seed(default_count: u64, scenario: impl Fn(u64)) {
    let (seeds, mut failed_seeds) = (read_seeds().unwrap_or(0..default_count), Vec::new());
    for seed in seeds.clone() {
        let RunResult { has_passed, trace } = run_seed(seed, &scenario);
        if env::var_os("SEED").is_some() || (!has_passed && failed_seeds.is_empty()) {
            println!("{trace}");
        }
        if !has_passed {
            println!("SEED={seed} failed");
            failed_seeds.push(seed);
        }
    }
    assert!(failed_seeds.is_empty(), "of the seeds {seeds:?}, these failed: {failed_seeds:?}");
}

/// Runs `scenario` once.
pub fn run_seed(seed: u64, scenario: impl Fn(u64)) -> RunResult {
    install_hooks();
    HAS_PANICKED.set(false);
    // Brokers take replica ids, jitter and the names of spare files from the global generator.
    fastrand::seed(seed);
    _ = panic::catch_unwind(AssertUnwindSafe(|| scenario(seed)));
    RunResult { has_passed: !has_panicked(), trace: String::from_utf8(TRACE.take()).unwrap() }
}

/// Whether the current run has panicked, also in a task whose runtime has caught it.
pub fn has_panicked() -> bool {
    HAS_PANICKED.get()
}

/// Calls `action`, and omits its logs from the trace.
pub fn run_without_trace(action: impl FnOnce()) {
    let trace = TRACE.take();
    action();
    TRACE.set(trace);
}

fn read_seeds() -> Option<Range<u64>> {
    let parse_seed = |text: &str| {
        text.parse::<u64>().unwrap_or_else(|error| panic!("invalid seed {text:?}: {error}"))
    };
    if let Ok(text) = env::var("SEED") {
        return Some(parse_seed(&text)..parse_seed(&text) + 1);
    }
    let text = env::var("SEEDS").ok()?;
    let (start, end) = text.split_once("..").unwrap_or(("0", &text));
    Some(parse_seed(start)..parse_seed(end))
}

fn install_hooks() {
    static INSTALLATION: Once = Once::new();
    INSTALLATION.call_once(|| {
        let write_prefix: fn(&mut Writer) -> fmt::Result = |writer| {
            let node = get_current_node().map_or("scenario".to_owned(), |node| node.to_string());
            write!(writer, "{:7.3} {node}", get_elapsed_time().as_secs_f64())
        };
        let level =
            env::var("LOG_LEVEL").map_or(Level::INFO, |text| text.parse().expect("LOG_LEVEL"));
        let builder = tracing_subscriber::fmt().with_max_level(level).with_target(false);
        builder.with_timer(write_prefix).with_writer(|| TraceWriter).init();
        let print_panic = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            HAS_PANICKED.set(true);
            tracing::error!("{info}");
            print_panic(info);
        }));
    });
}

struct TraceWriter;

impl io::Write for TraceWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        TRACE.with_borrow_mut(|trace| trace.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
