//! The JSON API below `/api`, which `static/api.js` calls.

use std::cmp::Reverse;
use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::Uri;
use axum::http::request::Parts;
use axum::routing::{get, post};
use futures::future::join_all;
use nsq_catalog::Action;
use nsq_http::{
    AdminAccess, ApiError, ApiResult, Params, build_json_response, build_text_response,
};
use nsq_lookup::{
    Brokers, LookupService, LookupState, build_finding_routes, build_message_routes,
    build_shard_routes,
};
use serde_json::json;

use crate::overview::Overview;

/// Limits the fan-out of `/topic`: a topic may be on a thousand brokers, and a page polls every few
/// seconds.
const MAX_QUERIED_BROKER_COUNT: usize = 50;

/// Builds the router of the UI's own endpoints, the message API and the shard API.
pub(crate) fn build_router<B: Brokers>(
    brokers: Arc<B>,
    access: AdminAccess,
    cluster_name: &str,
) -> Router {
    let cluster_name: Arc<str> = cluster_name.into();
    let get_overview = async move |State(service): LookupState<B>| {
        build_json_response(&Overview::new(
            &cluster_name,
            &service.get_topology(),
            service.summarize_replication(),
        ))
    };
    Router::new()
        .route("/overview", get(get_overview))
        .route("/topic", get(get_topic))
        .route("/change", post(apply_change))
        .with_state(Arc::new(LookupService::new(brokers.clone(), access.clone())))
        .merge(build_message_routes(brokers.clone(), access.clone()))
        .merge(build_finding_routes(brokers.clone(), access.clone(), true))
        .merge(build_shard_routes(brokers, access))
}

/// Returns a topic's stats and clients at each broker: hubs first, and then by descending backlog.
async fn get_topic<B: Brokers>(State(service): LookupState<B>, uri: Uri) -> ApiResult {
    let topic = Params::parse(&uri)?.get_valid_topic("INVALID_ARG_TOPIC")?;
    let topology = service.get_topology();
    let mut topic_nodes: Vec<_> = topology.find_topic_nodes(&topic).collect();
    topic_nodes.sort_by_key(|(node, report)| {
        let channel_backlogs =
            report.channels.iter().map(|channel| channel.depth + channel.in_flight);
        Reverse((node.report.is_hub, report.depth + channel_backlogs.sum::<u64>()))
    });
    topic_nodes.truncate(MAX_QUERIED_BROKER_COUNT);
    let requests = topic_nodes.iter().map(|(node, _)| service.fetch_clients(node, &topic));
    let entries = join_all(requests).await.into_iter().zip(topic_nodes).map(|(clients, (node, report))| {
        json!({ "broker": node.report.name, "held": report, "clients": clients })
    });
    Ok(build_json_response(&entries.collect::<Vec<_>>()))
}

/// Creates, deletes, empties, pauses or unpauses a topic or a channel. The response to a creation
/// says whether the name was new.
async fn apply_change<B: Brokers>(State(service): LookupState<B>, request: Parts) -> ApiResult {
    let params = service.authorize_admin(&request)?;
    let topic = params.get_valid_topic("INVALID_ARG_TOPIC")?;
    let channel = params.get("channel").map(|_| params.get_topic_and_channel()).transpose()?;
    let channel = channel.map(|(_, channel)| channel);
    let action = match params.get("action").as_deref() {
        Some("create") => Action::Create,
        Some("delete") => Action::Delete,
        Some("empty") => Action::Empty,
        Some("pause") => Action::Pause,
        Some("unpause") => Action::Unpause,
        _ => return Err(ApiError::bad_request("INVALID_ARG_ACTION")),
    };
    if action == Action::Create {
        let is_new = !service.get_topology().contains(&topic, channel.as_deref());
        service.create_entity(&topic, channel).await?;
        return Ok(build_json_response(&json!({ "created": is_new })));
    }
    service.apply_change(action, &topic, channel).await?;
    Ok(build_text_response(""))
}
