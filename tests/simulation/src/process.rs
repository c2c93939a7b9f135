//! Simulated time. Each process has a Tokio runtime with a paused clock, which runs only when the
//! simulation steps it. A process that is not stepped is frozen, as by SIGSTOP.

use std::cell::Cell;
use std::time::Duration;

use tokio::runtime::{Builder, Runtime};
use tokio::time::{Instant, advance, sleep};

use crate::node::Node;

/// The processes take turns to run for this long. It is also the minimum network latency, so that
/// no packet arrives before its send time.
pub const TICK: Duration = Duration::from_millis(10);

thread_local! {
    /// The process that is running, and an instant of its clock with the equivalent simulated time.
    static CURRENT_PROCESS: Cell<Option<(Node, Instant, Duration)>> = const { Cell::new(None) };
    /// The start of the current step.
    static STEP_TIME: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

/// Returns the time since the start of the simulation.
pub fn get_elapsed_time() -> Duration {
    CURRENT_PROCESS.get().map_or(STEP_TIME.get(), |(_, instant, time)| time + instant.elapsed())
}

/// Sets the time at which the next step starts.
pub fn set_step_time(time: Duration) {
    CURRENT_PROCESS.set(None);
    STEP_TIME.set(time);
}

/// Returns the node whose process is running.
pub fn get_current_node() -> Option<Node> {
    CURRENT_PROCESS.get().map(|(node, ..)| node)
}

/// A set of tasks with a clock. Dropping it kills them.
pub struct Process {
    node: Node,
    runtime: Runtime,
    /// The simulated time up to which the process has run.
    time: Duration,
}

impl Process {
    /// Creates a process without tasks.
    pub fn new(node: Node, seed: u64) -> Self {
        let mut builder = Builder::new_current_thread();
        #[cfg(tokio_unstable)]
        builder.rng_seed(tokio::runtime::RngSeed::from_bytes(&seed.to_le_bytes()));
        #[cfg(not(tokio_unstable))]
        let _ = seed;
        let runtime = builder.enable_time().start_paused(true).build().unwrap();
        Self { node, runtime, time: STEP_TIME.get() }
    }

    /// Calls `action` in the process, where it can spawn tasks and read the clock.
    pub fn enter<R>(&self, action: impl FnOnce() -> R) -> R {
        self.block_on(async { action() })
    }

    /// Runs the tasks for one [`TICK`]. If the process has missed steps, its clock first jumps.
    pub fn step(&mut self) {
        let pause_duration = STEP_TIME.get() - self.time;
        self.block_on(async {
            if !pause_duration.is_zero() {
                advance(pause_duration).await;
            }
            sleep(TICK).await;
        });
        self.time = STEP_TIME.get() + TICK;
    }

    fn block_on<R>(&self, future: impl Future<Output = R>) -> R {
        self.runtime.block_on(async {
            CURRENT_PROCESS.set(Some((self.node, Instant::now(), self.time)));
            let result = future.await;
            CURRENT_PROCESS.set(None);
            result
        })
    }
}
