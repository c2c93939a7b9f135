//! The kube-nsq command line, which also implements NSQ's utilities under their own names.

mod broker_set;
mod cli;
mod client;
mod commands;
mod context;
mod diagnosis;
mod error;
mod kubernetes;
mod output;
mod shards;
mod stats;
mod utilities;
mod values;

use std::process::ExitCode;

use tokio::signal::unix::{SignalKind, signal};

use cli::Cli;
use context::Context;
use error::CliError;

fn main() -> ExitCode {
    let (cli, program) = Cli::load(std::env::args_os());
    output::init_logging(cli.globals.log_level);
    let Err(error) = run(cli, program) else { return ExitCode::SUCCESS };
    let code = error::get_exit_code(&error);
    if code != 0 {
        let cause = output::escape_for_terminal(nsq_flags::format_error_chain(&*error));
        output::print_stderr(format_args!("{program}: {cause}\n"));
    }
    ExitCode::from(code)
}

fn run(Cli { globals, command }: Cli, program: &'static str) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let context = Context::new(globals, program);
    let result = runtime.block_on(async {
        // The first signal starts a graceful shutdown, and the second exits immediately.
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let signals = async {
            for _ in 0..2 {
                tokio::select! {
                    _ = interrupt.recv() => context.shutdown().cancel(),
                    _ = terminate.recv() => context.shutdown().cancel(),
                }
            }
        };
        tokio::select! {
            result = command.run(&context) => result,
            () = signals => Err(CliError::Interrupted.into()),
        }
    });
    // A thread may still be waiting for standard input.
    runtime.shutdown_background();
    result
}
