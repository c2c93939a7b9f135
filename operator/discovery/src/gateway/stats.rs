//! `/stats`: the brokers' statistics, limited to the caller's own topics and channels.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::Uri;
use axum::routing::get;
use axum::{Extension, Router};
use futures::{StreamExt, stream};
use nsq_api::gateway::BrokerStats;
use nsq_api::names::HTTP_PORT;
use nsq_auth::{Action, Principal};
use nsq_client::{HttpClient, TcpDialer, build_target};
use nsq_http::{ApiError, ApiResult, Params, build_json_response};
use nsq_lookup::Brokers;
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use crate::owners::ClusterOwners;
use crate::registry::BrokerRegistry;

/// Short, because the response waits for the slowest broker.
const BROKER_TIMEOUT: Duration = Duration::from_secs(5);
/// For one topic at one broker. Parsed JSON takes several times this.
const MAX_RESPONSE_BYTES: usize = 2 << 20;
const MAX_CONCURRENT_BROKERS: usize = 8;
const MAX_CONCURRENT_CALLERS: usize = 4;

/// No topic has this name, so a broker responds with its health alone.
const NO_TOPIC: &str = "#";

struct StatsService {
    registry: Arc<BrokerRegistry>,
    permits: Semaphore,
}

/// What to request from one broker.
struct BrokerQuery {
    name: String,
    /// `None` for a hub to which discovery has no link.
    address: Option<SocketAddr>,
    topics: Vec<String>,
    /// Whether it is a sidecar in the caller's namespace.
    is_own_sidecar: bool,
}

/// Creates the router of `/stats`.
pub fn create_stats_route(registry: Arc<BrokerRegistry>) -> Router {
    let service = StatsService { registry, permits: Semaphore::new(MAX_CONCURRENT_CALLERS) };
    Router::new().route("/stats", get(collect_stats)).with_state(Arc::new(service))
}

async fn collect_stats(
    State(service): State<Arc<StatsService>>,
    Extension(principal): Extension<Principal>,
    uri: Uri,
) -> ApiResult {
    let params = Params::parse(&uri)?;
    let include_clients = params.get_boolean("include_clients").unwrap_or(true);
    let _permit = service.permits.acquire().await;
    let owners = service.registry.get_owners();
    let topic = params.get("topic");
    if let Some(topic) =
        topic.as_deref().filter(|topic| !owners.is_topic_visible(&principal, topic))
    {
        service
            .registry
            .authorize(&principal, Action::Administer, topic, None)
            .map_err(|denial| ApiError::forbidden(denial.to_string()))?;
    }
    let queries = plan_queries(&service.registry, &owners, &principal, topic.as_deref());
    let http = HttpClient::new(Arc::new(TcpDialer), BROKER_TIMEOUT, BROKER_TIMEOUT)
        .with_max_response_bytes(MAX_RESPONSE_BYTES);
    let (http, owners, principal) = (&http, &owners, &principal);
    let requests = queries.into_iter().map(|query| async move {
        let response = fetch_stats(http, &query, include_clients, owners, principal).await;
        let response = response.map_err(|error| format!("{}: {error:#}", query.name));
        BrokerStats { address: query.name, response }
    });
    let brokers: Vec<_> =
        stream::iter(Vec::from_iter(requests)).buffered(MAX_CONCURRENT_BROKERS).collect().await;
    Ok(build_json_response(&brokers))
}

/// Selects every hub, the caller's sidecars, and the sidecars that have one of the caller's topics.
fn plan_queries(
    registry: &BrokerRegistry,
    owners: &ClusterOwners,
    principal: &Principal,
    topic: Option<&str>,
) -> Vec<BrokerQuery> {
    let hub_count = registry.get_desired_state().hubs;
    let is_selected = |name: &&String| {
        topic.is_none_or(|topic| topic == *name) && owners.is_topic_visible(principal, name)
    };
    let format_name =
        |pod: &str, namespace: &str| format!("{pod}.{namespace}:{}", HTTP_PORT.number);
    let cluster = registry.subscribe();
    let cluster = cluster.borrow();
    let id = cluster.id();
    let missing_hubs = (0..hub_count).filter(|ordinal| cluster.find_live_hub(*ordinal).is_none());
    let mut queries = Vec::from_iter(missing_hubs.map(|ordinal| BrokerQuery {
        name: format_name(&id.hub_pod_name(ordinal), &id.namespace),
        address: None,
        topics: Vec::new(),
        is_own_sidecar: false,
    }));
    for broker in cluster.iter_live_brokers() {
        let (endpoint, names) =
            (broker.endpoint, broker.pod_report.topics.iter().map(|topic| &topic.name));
        let topics = Vec::from_iter(names.filter(is_selected).cloned());
        let is_own_sidecar =
            !endpoint.is_hub() && principal.namespace() == Some(&endpoint.namespace);
        if endpoint.is_hub() || !topics.is_empty() || is_own_sidecar {
            queries.push(BrokerQuery {
                name: format_name(&endpoint.pod_name, &endpoint.namespace),
                // Not the reported port, which a sidecar chooses.
                address: Some(SocketAddr::new(endpoint.address, HTTP_PORT.number)),
                topics,
                is_own_sidecar,
            });
        }
    }
    queries
}

/// Requests one topic at a time, so that other namespaces' topics cost no memory.
async fn fetch_stats(
    http: &HttpClient,
    query: &BrokerQuery,
    include_clients: bool,
    owners: &ClusterOwners,
    principal: &Principal,
) -> anyhow::Result<Value> {
    let address =
        query.address.ok_or_else(|| anyhow::anyhow!("discovery has no link to it"))?.to_string();
    let (mut health, mut topics) = (Value::Null, Vec::new());
    let mut names = Vec::from_iter(query.topics.iter().map(String::as_str));
    if names.is_empty() {
        names.push(NO_TOPIC);
    }
    for name in names {
        let params = [
            ("format", "json"),
            ("include_mem", "false"),
            ("include_clients", if include_clients { "true" } else { "false" }),
            ("topic", name),
        ];
        let mut response: serde_json::Map<String, Value> =
            http.get(&address, &build_target("/stats", &params)).await?;
        health = response.remove("health").unwrap_or_default();
        let topic = response.get_mut("topics").and_then(|topics| topics.get_mut(0));
        topics.extend(
            topic.map(|topic| remove_foreign_channels(topic.take(), name, owners, principal)),
        );
    }
    Ok(json!({ "health": redact_health(health, query.is_own_sidecar), "topics": topics }))
}

/// The error of a hub or of another namespace's sidecar can name another tenant's topic.
fn redact_health(health: Value, is_own_sidecar: bool) -> Value {
    let is_error = health.as_str().is_some_and(|text| text != "OK");
    if is_error && !is_own_sidecar { json!("NOK - a disk error") } else { health }
}

fn remove_foreign_channels(
    mut stats: Value,
    topic: &str,
    owners: &ClusterOwners,
    principal: &Principal,
) -> Value {
    if let Some(channels) = stats.get_mut("channels").and_then(Value::as_array_mut) {
        channels.retain(|channel| {
            channel["channel_name"]
                .as_str()
                .is_some_and(|name| owners.is_administrator(principal, topic, Some(name)))
        });
    }
    stats
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_error_of_an_own_sidecar_is_relayed() {
        let error = "NOK - cannot write to topic ledger";
        for (health, is_own_sidecar, expected) in
            [("OK", false, "OK"), (error, true, error), (error, false, "NOK - a disk error")]
        {
            assert_eq!(redact_health(json!(health), is_own_sidecar), expected);
        }
    }
}
