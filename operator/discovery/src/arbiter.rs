//! Stores the hubs' proposals in the shards' ConfigMap, by compare-and-swap.
//!
//! Every decision follows a consistent read. The watch only triggers one, since it may lag.

mod decision;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::PostParams;
use kube::{Api, Client};
use nsq_api::cache::Cache;
use nsq_api::names::ClusterId;
use nsq_peer::ShardRecord;
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, sleep, timeout};

use self::decision::{Decision, decide_update};
use crate::cluster_state::RecordStatus;
use crate::registry::BrokerRegistry;

/// A hub repeats a proposal that is dropped because this many are queued.
pub const MAX_QUEUED_PROPOSALS: usize = 256;
/// Short, so that a failover survives one dead connection. It doubles after each timeout, so that
/// a slow API server does not block all progress.
const MIN_REQUEST_TIMEOUT: Duration = Duration::from_millis(600);
const MAX_REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// Each conflict means that another writer has succeeded.
const MAX_WRITE_ATTEMPTS: usize = 8;
/// The interval between reads while the records are not known to be current.
const RETRY_INTERVAL: Duration = Duration::from_millis(500);
/// Bounds the request rate while hubs repeat proposals that cannot succeed.
const REJECTION_DELAY: Duration = Duration::from_millis(100);
/// Longer than a hub takes to report a record that it received just before the loss.
const REBUILD_DELAY: Duration = nsq_link::HEARTBEAT_INTERVAL.saturating_mul(2);

/// A shard, and the record that a hub proposes for it.
pub type Proposal = (u32, ShardRecord);

/// Decides `proposals`, and keeps the records in `registry` in sync with the ConfigMap.
pub async fn run_arbiter_loop(
    client: &Client,
    id: &ClusterId,
    registry: &BrokerRegistry,
    mut proposals: mpsc::Receiver<Proposal>,
) -> ! {
    let mut arbiter = Arbiter::new(client, id, registry);
    let changed = Arc::new(Notify::new());
    let _watch = Cache::watch_named(arbiter.api.clone(), &arbiter.name, {
        let changed = changed.clone();
        move || changed.notify_one()
    });
    let mut has_failed = false;
    loop {
        let mut batch = Vec::new();
        tokio::select! {
            1.. = proposals.recv_many(&mut batch, MAX_QUEUED_PROPOSALS) => {}
            () = changed.notified() => {}
            () = sleep(RETRY_INTERVAL) => {
                if !has_failed && registry.subscribe().borrow().are_records_current() {
                    continue;
                }
            }
        }
        let previous_records = registry.subscribe().borrow().records().clone();
        let result = arbiter.process_batch(&batch).await;
        if let Err(error) = &result
            && !has_failed
        {
            tracing::warn!("shards cannot fail over: {error:#}");
        }
        has_failed = result.is_err();
        if !batch.is_empty() {
            registry.resend_directory();
            if *registry.subscribe().borrow().records() == previous_records {
                sleep(REJECTION_DELAY).await;
            }
        }
    }
}

struct Arbiter<'a> {
    api: Api<ConfigMap>,
    name: String,
    registry: &'a BrokerRegistry,
    request_timeout: Duration,
    /// Set while the ConfigMap lacks records.
    loss_time: Option<Instant>,
}

impl<'a> Arbiter<'a> {
    fn new(client: &Client, id: &ClusterId, registry: &'a BrokerRegistry) -> Self {
        Self {
            api: Api::default_namespaced(client.clone()),
            name: id.shards_config_map_name(),
            registry,
            request_timeout: MIN_REQUEST_TIMEOUT,
            loss_time: None,
        }
    }

    /// Reads the ConfigMap, stores the acceptable `proposals`, and updates the registry.
    async fn process_batch(&mut self, proposals: &[Proposal]) -> anyhow::Result<()> {
        let result = timeout(self.request_timeout, self.compare_and_swap(proposals)).await;
        let request_timeout = self.request_timeout;
        self.request_timeout = match result {
            Ok(_) => MIN_REQUEST_TIMEOUT,
            Err(_) => MAX_REQUEST_TIMEOUT.min(2 * request_timeout),
        };
        result
            .unwrap_or_else(|_| bail!("no response within {request_timeout:?}"))
            .with_context(|| format!("cannot update ConfigMap {}", self.name))
    }

    /// After a conflict the proposals are decided again, which rejects those whose shard has changed.
    async fn compare_and_swap(&mut self, proposals: &[Proposal]) -> anyhow::Result<()> {
        for _ in 0..MAX_WRITE_ATTEMPTS {
            // Copied before the read, so that a newer record proves that the ConfigMap has lost it.
            let (known, have_all_hubs_reported) = {
                let state = self.registry.subscribe();
                let state = state.borrow();
                (state.records().clone(), state.have_all_hubs_reported())
            };
            let may_rebuild = have_all_hubs_reported
                && self.loss_time.is_some_and(|time| time.elapsed() >= REBUILD_DELAY);
            let Some(config_map) = self.api.get_opt(&self.name).await? else {
                self.publish(Decision::default());
                return Ok(());
            };
            let data = config_map.data.clone().unwrap_or_default();
            let decision = decide_update(&data, &known, proposals, may_rebuild);
            if decision.data != data {
                let config_map = ConfigMap { data: Some(decision.data.clone()), ..config_map };
                match self.api.replace(&self.name, &PostParams::default(), &config_map).await {
                    Err(kube::Error::Api(status)) if status.is_conflict() => continue,
                    result => result?,
                };
            }
            self.publish(decision);
            return Ok(());
        }
        bail!("{MAX_WRITE_ATTEMPTS} consecutive writes had a conflict")
    }

    fn publish(&mut self, Decision { records, status, .. }: Decision) {
        let name = &self.name;
        match (self.loss_time, status == RecordStatus::Current) {
            (None, false) => {
                tracing::warn!("ConfigMap {name} is absent or lacks records; waiting for all hubs");
                self.loss_time = Some(Instant::now());
            }
            (Some(_), true) => {
                tracing::info!("ConfigMap {name} has the records of all shards");
                self.loss_time = None;
            }
            _ => {}
        }
        self.registry.update(|state| state.set_stored_records(records, status));
    }
}
