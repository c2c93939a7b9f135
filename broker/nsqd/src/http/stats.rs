//! `/stats`, in NSQ's JSON and text formats.

mod text;

use axum::extract::{Extension, State};
use axum::http::Uri;
use nsq_catalog::AdminError;
use nsq_http::{ApiResult, Params};
use nsq_protocol::NSQ_VERSION;
use nsq_queue::SECOND;
use serde::Serialize;

use super::HostState;
use super::status::check_health;
use crate::Host;
use crate::host::BulkQueryGuard;
use crate::stats::{ClientSnapshot, MemorySnapshot, StatsCollector, TopicSnapshot};

/// The body of the response.
#[derive(Serialize)]
struct StatsResponse<'a> {
    version: &'static str,
    health: String,
    start_time: u64,
    /// `None` if the requested topic does not exist.
    topics: Option<Vec<TopicSnapshot<'a>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    memory: Option<MemorySnapshot>,
    producers: Option<Vec<ClientSnapshot<'a>>>,
}

/// `/stats`.
pub(super) async fn handle_stats(
    State(HostState(host)): State<HostState>,
    Extension(guard): Extension<Option<BulkQueryGuard>>,
    uri: Uri,
) -> ApiResult {
    let Some(guard) = guard else { return build_response(&host, &uri) };
    let result = host.run_bulk_query(guard, move |host| build_response(host, &uri)).await;
    result.map_err(|error| AdminError::Unavailable(error.to_string()))?
}

fn build_response(host: &Host, uri: &Uri) -> ApiResult {
    let broker = host.local();
    let params = Params::parse(uri)?;
    let filter = |key| params.get(key).filter(|name| !name.is_empty());
    let (topic_filter, channel_filter) = (filter("topic"), filter("channel"));
    let clients = (params.get_boolean("include_clients") != Some(false))
        .then(|| broker.clients().take_snapshot());
    let collector =
        StatsCollector::new(clients.as_ref(), topic_filter.as_deref(), channel_filter.as_deref());
    let is_found = topic_filter
        .as_deref()
        .is_none_or(|name| host.iter_topic_stats(Some(name), false).next().is_some());
    let stats = StatsResponse {
        version: NSQ_VERSION,
        health: check_health(host).map_or_else(|error| error, str::to_owned),
        start_time: broker.node().clock().start_time() / SECOND,
        topics: is_found.then(|| collector.collect_topics(host)),
        memory: (params.get_boolean("include_mem") != Some(false)).then(MemorySnapshot::measure),
        producers: collector.collect_producers(),
    };
    Ok(match params.get("format").as_deref() {
        Some("json") => nsq_http::build_json_response(&stats),
        _ => nsq_http::build_text_response(
            text::TextFormatter { stats: &stats, now: broker.node().clock().now().wall / SECOND }
                .to_string(),
        ),
    })
}
