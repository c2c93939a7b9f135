//! The nsqd binary: parses the options, starts the runtime, and maps the result to an exit code.

use std::process::ExitCode;
use std::sync::Arc;

use nsq_allocator::CountingAllocator;
use nsq_memory::MemoryBudget;
use nsqd::{Options, UnsentMessages};

/// Counts the heap for the memory budget.
#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// Enough for the flushes of a hub's three shards and local broker, 16 each, to leave 32 threads
/// for replication and DNS lookups. Threads start on demand, and exit when idle.
const MAX_BLOCKING_THREADS: usize = 96;

/// Distinct from 1, a failure to start, and 2, an invalid command line.
const UNSENT_MESSAGES_EXIT_CODE: u8 = 3;

fn main() -> ExitCode {
    let (options, warnings) =
        Options::load(std::env::args_os().skip(1)).unwrap_or_else(|error| error.exit());
    nsqd::preflight::check_tls_files(&options).unwrap_or_else(|error| error.exit());
    nsqd::logging::init(options.log_level);
    warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    // Parsing the options takes more memory than an idle broker does.
    nsq_allocator::release_free_pages();
    match run_broker(options) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{}", nsq_flags::format_error_chain(&*error));
            if error.is::<UnsentMessages>() {
                UNSENT_MESSAGES_EXIT_CODE.into()
            } else {
                ExitCode::FAILURE
            }
        }
    }
}

/// Runs the broker on a new runtime until it shuts down.
fn run_broker(options: Options) -> anyhow::Result<()> {
    let memory = Arc::new(create_memory_budget(&options));
    if let Some(trimmer) = nsq_allocator::configure_arenas(options.threads, memory.limit()) {
        std::thread::Builder::new().name("arena-trimmer".into()).spawn(|| trimmer.run_loop())?;
    }
    let mut builder = tokio::runtime::Builder::new_current_thread();
    if options.threads.get() > 1 {
        builder = tokio::runtime::Builder::new_multi_thread();
        builder.worker_threads(options.threads.get());
    }
    let runtime = builder.max_blocking_threads(MAX_BLOCKING_THREADS).enable_all().build()?;
    let result = runtime.block_on(nsqd::run_server(options, memory));
    // Do not wait for blocking tasks: a DNS lookup may still be running.
    runtime.shutdown_background();
    result
}

/// Creates the process's only budget, from `--max-memory` or else from the host's limit.
fn create_memory_budget(options: &Options) -> MemoryBudget {
    let limit = options.max_memory.or_else(nsq_memory::read_host_memory_limit);
    MemoryBudget::new(limit.map_or(usize::MAX, |bytes| bytes as usize), nsq_allocator::measure_heap)
}
