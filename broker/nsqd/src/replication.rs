//! Replicates a hub's shards. It drives `nsq-replication`, which decides, and `nsq-mirror`, which
//! copies the files.
//!
//! Each replica has a `replica_task`. While that leads, a `term_task` opens the shard's broker with
//! a `leadership` as its commit gate, and runs a `follower_link` for each other replica.

mod follower_link;
mod leadership;
mod replica_set;
mod replica_task;
mod shared_replica;
mod startup;
mod state_file;
mod term_task;

use std::io::Cursor;
use std::sync::Arc;
use std::time::Duration;

use nsq_link::Link;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::time::{MissedTickBehavior, interval};

use crate::services::ReplicationEvent;
use crate::{Hub, Stream};
use replica_set::ReplicaSet;

const HEARTBEAT_INTERVAL: Duration = Duration::from_nanos(nsq_replication::HEARTBEAT_INTERVAL);
const LAG_TIMEOUT: Duration = Duration::from_nanos(nsq_replication::LAG_TIMEOUT);
/// Bounds a shutdown whose handovers cannot complete. The followers then time the leader out.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(20);

type ReplicationLink = Link<Stream>;

/// Runs the hub's replicas. Once `shutdown` completes, hands their shards over and returns.
pub async fn run_replication(hub: Arc<Hub>, shutdown: impl Future<Output = ()>) {
    let replicas = Arc::new(ReplicaSet::new(hub.clone()));
    let stop = async {
        shutdown.await;
        _ = tokio::time::timeout(SHUTDOWN_TIMEOUT, replicas.shut_down()).await;
    };
    tokio::select! {
        biased;
        () = publish_statuses(&hub, &replicas) => {}
        () = dispatch_events(&hub, &replicas) => {}
        () = stop => {}
    }
}

async fn publish_statuses(hub: &Hub, replicas: &ReplicaSet) {
    let mut ticks = interval(HEARTBEAT_INTERVAL / 2);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        hub.replication().set_statuses(replicas.collect_statuses());
        if replicas.are_settled() {
            hub.replication().set_ready();
        }
        ticks.tick().await;
    }
}

async fn dispatch_events(hub: &Hub, replicas: &Arc<ReplicaSet>) {
    let mut link_tasks = tokio::task::JoinSet::new();
    loop {
        match hub.replication().receive_event().await {
            ReplicationEvent::Directory(directory) => replicas.apply_directory(directory),
            ReplicationEvent::ForcePromotion { shard, version } => {
                replicas.force_promotion(shard, version)
            }
            ReplicationEvent::Link { hub, link } => {
                while link_tasks.try_join_next().is_some() {}
                let replicas = replicas.clone();
                link_tasks.spawn(async move {
                    if let Err(error) = replicas.serve_leader(link).await {
                        tracing::debug!(hub, %error, "a link from a leader has ended");
                    }
                });
            }
        }
    }
}

/// Returns the bytes of `link` that follow its last JSON frame.
fn into_stream(link: ReplicationLink) -> impl AsyncRead + AsyncWrite + Unpin + Send + 'static {
    let (stream, buffered_bytes) = link.into_parts();
    let (reader, writer) = tokio::io::split(stream);
    tokio::io::join(Cursor::new(buffered_bytes).chain(reader), writer)
}
