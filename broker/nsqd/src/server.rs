//! Runs a broker on real sockets and a real disk until it receives SIGTERM or SIGINT.

mod listeners;

use std::io;
use std::sync::Arc;

use anyhow::Context;
use nsq_log::{Directory, RealDisk};
use nsq_memory::MemoryBudget;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;

use crate::clock::Clock;
use crate::config::Options;
use crate::host::Host;
use crate::hub::Hub;
use crate::import::import_go_data;
use crate::peer::{self, TlsConnector};
use crate::replication::run_replication;
use crate::{lookupd, manifests, statsd};
use listeners::Listeners;

/// Binds the ports, opens the data directory, and serves clients until a graceful shutdown ends.
pub async fn run_server(mut options: Options, memory: Arc<MemoryBudget>) -> anyhow::Result<()> {
    let mut shutdown_signal = std::pin::pin!(listen_for_shutdown_signal()?);
    raise_descriptor_limit();
    let declared_topics = manifests::read_manifests(&options.manifests)?;
    let listeners = Listeners::bind(&mut options)?;

    let seed = getrandom::u64().context("cannot get a random seed")?;
    let directory = Directory::new(Arc::new(RealDisk), &options.data_path);
    let host = Host::open(options, directory.clone(), Clock::system(), memory, seed)?;
    let (broker, options) = (host.local(), &host.shared().options);
    let _import_lock = tokio::select! {
        result = import_go_data(broker, &directory) => result.with_context(|| {
            format!("cannot import Go nsqd's data in {}", directory.path().display())
        })?,
        () = &mut shutdown_signal => return Ok(()),
    };

    let mut tasks = JoinSet::new();
    if !options.manifests.is_empty() {
        let reload_signal = signal(SignalKind::hangup())?;
        broker.catalog().apply_manifests(declared_topics).await?;
        tasks.spawn(manifests::run_reload_loop(broker.clone(), reload_signal));
    }
    tasks.spawn(lookupd::run_registration_loop(host.clone()));
    if !broker.node().is_clustered() {
        let host = host.clone();
        tasks.spawn(async move { nsq_lookup::run_history_loop(&*host).await });
    }
    if let Some(address) = options.stats.statsd_address.clone() {
        tasks.spawn(statsd::run_report_loop(host.clone(), address));
    }
    let hub = listeners.link_credentials().and_then(|credentials| {
        let connector = Arc::new(TlsConnector::new(options, credentials.clone()));
        tasks.spawn(peer::run_hub_links(host.clone(), connector.clone()));
        Hub::new(host.clone(), connector)
    });
    let tcp_accept_task = listeners.spawn_accept_loops(&host, &mut tasks);

    let shutdown = async {
        shutdown_signal.await;
        // The other ports stay open during shutdown, for probes, scrapes and links.
        tcp_accept_task.inspect(|task| task.abort());
        host.begin_shutdown();
    };
    match hub {
        Some(hub) => run_replication(hub, shutdown).await,
        None => shutdown.await,
    }
    let result = host.shut_down().await;
    tasks.shutdown().await;
    Ok(result?)
}

/// Installs handlers for SIGTERM and SIGINT, and returns a future that completes on either.
fn listen_for_shutdown_signal() -> io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("exiting");
    })
}

/// Raises the soft limit on open files to the hard limit. Go's runtime does the same, so this
/// broker accepts as many clients as the Go nsqd that it replaces.
fn raise_descriptor_limit() {
    let limit = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }) {
        tracing::debug!(%error, "cannot raise the limit on open files");
    }
}
