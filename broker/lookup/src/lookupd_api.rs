//! The routes and handlers of nsqlookupd's HTTP API.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::Uri;
use axum::http::request::Parts;
use axum::response::Response;
use axum::routing::{get, post};
use nsq_catalog::AdminError;
use nsq_http::{
    AdminAccess, ApiError, ApiResult, Params, build_json_response, build_text_response,
    with_fallbacks,
};
use nsq_protocol::NSQ_VERSION;
use serde::Serialize;
use serde_json::json;

use crate::{
    Brokers, LookupService, LookupState, Node, build_finding_routes, build_message_routes,
    build_shard_routes,
};

/// Builds the router of nsqlookupd's HTTP API, the message API, the shard API and `/findings`. Serve it with
/// [`nsq_http::serve`].
pub fn create_router<B: Brokers>(brokers: Arc<B>, access: AdminAccess) -> Router {
    let messages = build_message_routes(brokers.clone(), access.clone());
    let shards = build_shard_routes(brokers.clone(), access.clone());
    let findings = build_finding_routes(brokers.clone(), access.clone(), false);
    let routes = Router::new()
        .route("/ping", get(async || build_text_response("OK")))
        .route("/info", get(async || build_json_response(&json!({ "version": NSQ_VERSION }))))
        .route("/lookup", get(look_up_topic))
        .route("/topics", get(list_topics))
        .route("/channels", get(list_channels))
        .route("/nodes", get(list_nodes))
        .route("/topic/create", post(create_topic))
        .route("/topic/delete", post(delete_topic))
        .route("/topic/tombstone", post(tombstone_topic))
        .route("/channel/create", post(create_channel))
        .route("/channel/delete", post(delete_channel))
        .with_state(Arc::new(LookupService::new(brokers, access)));
    with_fallbacks(routes.merge(messages).merge(shards).merge(findings))
}

/// A broker in a response. nsqlookupd calls brokers producers.
#[derive(Serialize)]
struct Producer<'a> {
    remote_address: SocketAddr,
    hostname: &'a str,
    broadcast_address: String,
    tcp_port: u16,
    http_port: u16,
    version: &'static str,
}

impl<'a> From<&'a Node> for Producer<'a> {
    fn from(node: &'a Node) -> Self {
        Self {
            remote_address: SocketAddr::new(node.address, node.report.tcp_port),
            hostname: &node.report.name,
            broadcast_address: node.format_host(),
            tcp_port: node.report.tcp_port,
            http_port: node.report.http_port,
            version: NSQ_VERSION,
        }
    }
}

async fn look_up_topic<B: Brokers>(State(service): LookupState<B>, uri: Uri) -> ApiResult {
    #[derive(Serialize)]
    struct LookupResponse<'a> {
        channels: BTreeSet<&'a str>,
        producers: Vec<Producer<'a>>,
    }

    let topic = Params::parse(&uri)?.get_topic()?;
    let topology = service.get_topology();
    let topic_nodes = topology.find_serving_nodes(&topic);
    if topic_nodes.is_empty() && !topology.is_topic_declared(&topic) {
        return Err(AdminError::TopicNotFound.into());
    }
    let listed_nodes = topic_nodes.into_iter().filter(|(_, report)| !report.tombstoned);
    Ok(build_json_response(&LookupResponse {
        channels: topology.list_channel_names(&topic),
        producers: listed_nodes.map(|(node, _)| node.into()).collect(),
    }))
}

async fn list_topics<B: Brokers>(State(service): LookupState<B>) -> Response {
    build_json_response(&json!({ "topics": service.get_topology().list_topic_names() }))
}

async fn list_channels<B: Brokers>(State(service): LookupState<B>, uri: Uri) -> ApiResult {
    let topic = Params::parse(&uri)?.get_topic()?;
    Ok(build_json_response(
        &json!({ "channels": service.get_topology().list_channel_names(&topic) }),
    ))
}

async fn list_nodes<B: Brokers>(State(service): LookupState<B>) -> Response {
    #[derive(Serialize)]
    struct NodeEntry<'a> {
        #[serde(flatten)]
        producer: Producer<'a>,
        tombstones: Vec<bool>,
        topics: Vec<&'a str>,
    }

    let topology = service.get_topology();
    let entries = topology.nodes().iter().map(|node| NodeEntry {
        producer: node.into(),
        tombstones: node.report.topics.iter().map(|topic| topic.tombstoned).collect(),
        topics: node.report.topics.iter().map(|topic| topic.name.as_str()).collect(),
    });
    build_json_response(&json!({ "producers": entries.collect::<Vec<_>>() }))
}

async fn create_topic<B: Brokers>(State(service): LookupState<B>, request: Parts) -> ApiResult {
    let topic = service.authorize_admin(&request)?.get_valid_topic("INVALID_ARG_TOPIC")?;
    service.create_entity(&topic, None).await?;
    Ok(build_text_response(""))
}

/// As on nsqlookupd, this deletes no message: nsqadmin and scripts call each broker next. Until
/// then, or until the tombstones expire, lookups of the topic list no producer.
async fn delete_topic<B: Brokers>(State(service): LookupState<B>, request: Parts) -> ApiResult {
    let topic = service.authorize_admin(&request)?.get_topic()?;
    let topology = service.get_topology();
    if topology.is_topic_declared(&topic) {
        return Err(AdminError::Declared.into());
    }
    for (node, _) in topology.find_topic_nodes(&topic) {
        service.tombstone_topic(node, &topic);
    }
    Ok(build_text_response(""))
}

async fn create_channel<B: Brokers>(State(service): LookupState<B>, request: Parts) -> ApiResult {
    let (topic, channel) = service.authorize_admin(&request)?.get_topic_and_channel()?;
    service.create_entity(&topic, Some(channel)).await?;
    Ok(build_text_response(""))
}

/// Channels are listed from the brokers' reports, so there is no separate registration to remove.
/// The channel is no longer listed once the caller deletes it on a broker.
async fn delete_channel<B: Brokers>(State(service): LookupState<B>, request: Parts) -> ApiResult {
    let (topic, channel) = service.authorize_admin(&request)?.get_topic_and_channel()?;
    let topology = service.get_topology();
    if topology.is_channel_declared(&topic, &channel) {
        return Err(AdminError::Declared.into());
    }
    if !topology.list_channel_names(&topic).contains(&*channel) {
        return Err(AdminError::ChannelNotFound.into());
    }
    Ok(build_text_response(""))
}

async fn tombstone_topic<B: Brokers>(State(service): LookupState<B>, request: Parts) -> ApiResult {
    let params = service.authorize_admin(&request)?;
    let topic = params.get_topic()?;
    let address = params.get("node").ok_or(ApiError::bad_request("MISSING_ARG_NODE"))?;
    for node in service.get_topology().nodes().iter().filter(|node| node.has_http_address(&address))
    {
        service.tombstone_topic(node, &topic);
    }
    Ok(build_text_response(""))
}
