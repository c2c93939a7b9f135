//! Runs [`nsq_diagnosis`] on a set of brokers, and serves the result at `/findings`.

use std::sync::Arc;
use std::time::UNIX_EPOCH;

use axum::Router;
use axum::http::request::Parts;
use axum::routing::get;
use nsq_diagnosis::{BrokerState, ClusterState, Diagnosis, SAMPLE_INTERVAL, Scope};
use nsq_http::{AdminAccess, ApiResult, Params, build_json_response};
use tokio::time::sleep;

use crate::{Brokers, Topology};

/// Builds the router of `/findings`. With `adds_flags`, suggested commands select these brokers.
///
/// A cluster's findings span its tenants, and so require admin access. A lone broker's are as public
/// as its statistics, except for ordering keys.
pub fn build_finding_routes<B: Brokers>(
    brokers: Arc<B>,
    access: AdminAccess,
    adds_flags: bool,
) -> Router {
    let list_findings = async move |request: Parts| -> ApiResult {
        let params = Params::parse(&request.uri)?;
        let topic = params.get("topic").map(|_| params.get_valid_topic("INVALID_ARG_TOPIC"));
        let topic = topic.transpose()?;
        let includes_keys = match access.check(&request) {
            Err(error) if brokers.has_tenants() => return Err(error),
            result => result.is_ok(),
        };
        let scope = Scope { topic: topic.as_deref(), tenant: None, includes_keys };
        let mut diagnosis = diagnose_brokers(&*brokers, scope);
        if adds_flags {
            diagnosis = diagnosis.with_nsqctl_flags(&brokers.list_nsqctl_flags());
        }
        Ok(build_json_response(&diagnosis))
    };
    Router::new().route("/findings", get(list_findings))
}

/// Returns the current findings on `brokers` within `scope`.
pub fn diagnose_brokers(brokers: &impl Brokers, scope: Scope) -> Diagnosis {
    with_cluster_state(brokers, |state| {
        nsq_diagnosis::diagnose(state, &brokers.history().lock(), scope)
    })
}

/// Records the history of `brokers`, until the future is dropped.
pub async fn run_history_loop(brokers: &impl Brokers) -> ! {
    loop {
        sleep(SAMPLE_INTERVAL).await;
        with_cluster_state(brokers, |state| brokers.history().lock().record(state));
    }
}

fn with_cluster_state<R>(brokers: &impl Brokers, action: impl FnOnce(&ClusterState) -> R) -> R {
    let (topology, replication) = (Topology::new(brokers), brokers.summarize_replication());
    let broker_states = topology.nodes().iter().map(|node| BrokerState {
        namespace: node.location.as_ref().map(|location| location.namespace.as_str()),
        report: &node.report,
    });
    action(&ClusterState {
        now: UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64,
        brokers: broker_states.collect(),
        unreachable_brokers: &brokers.list_unreachable_brokers(),
        desired_state: topology.desired_state(),
        shards: &replication.shards,
        are_records_lost: replication.are_records_lost,
    })
}
