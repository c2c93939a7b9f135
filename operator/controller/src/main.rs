//! The `nsq-operator` binary: the controller and the webhook, or one cluster's discovery.

mod api_error;
mod client_security;
mod container;
mod controller;
mod decisions;
mod early_pod;
mod installation;
mod metrics;
mod mount;
mod operator;
mod pki;
mod pod_spec;
mod probe;
mod reference;
mod resource_budget;
mod resource_policy;
mod webhook;

use std::io::Write;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Context;
use clap::{Parser, Subcommand};
use nsq_allocator::CountingAllocator;
use nsq_memory::MemoryBudget;
use tokio::signal::unix::{SignalKind, signal};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// Counts the heap for the memory budget.
#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

#[derive(Parser)]
#[command(version, about)]
struct Options {
    /// Minimum log level: debug, info, warn or error
    #[arg(long = "log-level", global = true, default_value = "info")]
    log_level: LevelFilter,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Reconcile the custom resources and inject sidecars
    Run(operator::Options),
    /// Serve nsqlookupd's HTTP API for one NsqCluster
    Discovery(nsq_discovery::Options),
    /// Wait until the broker in this pod serves requests
    Probe(probe::Options),
    /// Print the CustomResourceDefinitions as YAML
    Crds,
    /// Print the reference of the custom resources as Markdown
    Reference,
}

fn main() -> ExitCode {
    nsq_allocator::use_single_arena();
    let Err(error) = run_command() else { return ExitCode::SUCCESS };
    eprintln!("Error: {}", nsq_flags::format_error_chain(error.as_ref()));
    ExitCode::FAILURE
}

#[tokio::main(worker_threads = 2)]
async fn run_command() -> anyhow::Result<()> {
    let Options { log_level, command } = Options::parse();
    let output = tracing_subscriber::fmt::layer().with_target(false).with_writer(std::io::stderr);
    tracing_subscriber::registry().with(output).with(build_log_filter(log_level)).init();
    let memory_limit =
        nsq_memory::read_host_memory_limit().map_or(usize::MAX, |bytes| bytes as usize);
    let memory = Arc::new(MemoryBudget::new(memory_limit, nsq_allocator::measure_heap));

    match command {
        Command::Run(options) => {
            operator::run_operator(options, create_client()?, memory, listen_for_sigterm()?).await
        }
        Command::Discovery(options) => tokio::select! {
            result = nsq_discovery::run(options, create_client()?, memory) => result,
            () = listen_for_sigterm()? => Ok(()),
        },
        Command::Probe(options) => probe::wait_for_broker(options).await,
        Command::Crds => write_stdout(&reference::render_crds()?),
        Command::Reference => write_stdout(&reference::render_reference()?),
    }
}

/// Limits libraries to warnings, because their debug logs include the bodies of Secrets.
/// `kube_client` is disabled: its warning about an unparsable response includes the body, and it
/// also returns the error.
fn build_log_filter(level: LevelFilter) -> Targets {
    let libraries = Targets::new().with_default(level.min(LevelFilter::WARN));
    libraries.with_target("kube_client", LevelFilter::OFF).with_target("nsq", level)
}

/// Uses only the in-cluster configuration, because both subcommands connect to pod addresses.
fn create_client() -> anyhow::Result<kube::Client> {
    let config = kube::Config::incluster().context("this command must run in a pod")?;
    Ok(config.try_into()?)
}

fn listen_for_sigterm() -> anyhow::Result<impl Future<Output = ()>> {
    let mut sigterm = signal(SignalKind::terminate())?;
    Ok(async move {
        sigterm.recv().await;
    })
}

fn write_stdout(text: &str) -> anyhow::Result<()> {
    Ok(std::io::stdout().write_all(text.as_bytes())?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn subcommands_and_flags_keep_their_names() {
        let command = <Options as clap::CommandFactory>::command();
        let format_usage = |command: &clap::Command| {
            let flags = command.get_arguments().filter_map(clap::Arg::get_long);
            Vec::from_iter([command.get_name()].into_iter().chain(flags)).join(" ")
        };
        assert_eq!(format_usage(&command), "nsq-operator log-level");
        assert_eq!(
            Vec::from_iter(command.get_subcommands().map(format_usage)),
            [
                "run image image-pull-policy image-pull-secret certificate-lifetime \
                 platform-assigns-user host-network name pod-name webhook-port health-port",
                "discovery cluster pod-name link-credentials admin-token-file pod-domain",
                "probe port timeout",
                "crds",
                "reference"
            ]
        );
    }
}
