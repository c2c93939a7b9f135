//! The routes that browse, edit, rewind and redrive messages across all hubs. Go NSQ does not have them.

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::request::Parts;
use axum::routing::{get, post};
use nsq_auth::Action::Administer;
use nsq_catalog::Action;
use nsq_http::{AdminAccess, ApiResult, build_json_response, build_text_response};
use nsq_peer::EditAction;
use serde_json::json;

use crate::enqueue_api::create_enqueue_route;
use crate::message_params::{
    parse_browse_query, parse_edit_query, parse_message_id, parse_optional, parse_rewind,
};
use crate::pagination::ClusterPage;
use crate::{Brokers, LookupService, LookupState};

/// Builds the router of `/messages`, `/messages/ACTION`, `/channel/rewind` and `/channel/redrive`,
/// which all require the right to administer the topic or channel.
pub fn build_message_routes<B: Brokers>(brokers: Arc<B>, access: AdminAccess) -> Router {
    let add_edit_route = |router: Router<_>, action: EditAction| {
        let handler =
            move |service: LookupState<B>, request: Parts| edit_messages(service, request, action);
        router.route(&format!("/messages/{action}"), post(handler))
    };
    (EditAction::ALL.into_iter().fold(Router::new(), add_edit_route))
        .route("/messages", get(browse_messages))
        .route("/channel/rewind", get(preview_rewind).post(rewind_channel))
        .route("/channel/redrive", post(redrive_channel))
        .route("/messages/enqueue", create_enqueue_route())
        .with_state(Arc::new(LookupService::new(brokers, access)))
}

async fn browse_messages<B: Brokers>(State(service): LookupState<B>, request: Parts) -> ApiResult {
    let params = service.authorize_request(&request, Administer)?;
    let start = parse_optional(params, "cursor", str::parse)?;
    let ClusterPage { messages, next } =
        service.browse_shards(parse_browse_query(params)?, start).await?;
    let next = (!next.0.is_empty()).then(|| next.to_string());
    Ok(build_json_response(&json!({ "messages": messages, "next": next })))
}

async fn edit_messages<B: Brokers>(
    State(service): LookupState<B>,
    request: Parts,
    action: EditAction,
) -> ApiResult {
    let params = service.authorize_request(&request, Administer)?;
    let query = parse_edit_query(params, action)?;
    if query.channel.is_none() {
        service.authorize_all_channels(&request, &query.topic)?;
    }
    let counts = service.edit_messages(action, query).await?;
    Ok(build_json_response(
        &json!({ action.response_field(): counts.edited, "skipped": counts.skipped }),
    ))
}

async fn preview_rewind<B: Brokers>(State(service): LookupState<B>, request: Parts) -> ApiResult {
    let (topic, channel, to) = parse_rewind(service.authorize_request(&request, Administer)?)?;
    Ok(build_json_response(&service.preview_rewind(topic, channel, to).await?))
}

async fn rewind_channel<B: Brokers>(State(service): LookupState<B>, request: Parts) -> ApiResult {
    let (topic, channel, to) = parse_rewind(service.authorize_request(&request, Administer)?)?;
    service.apply_change(Action::Rewind { to }, &topic, Some(channel)).await?;
    Ok(build_text_response(""))
}

async fn redrive_channel<B: Brokers>(State(service): LookupState<B>, request: Parts) -> ApiResult {
    let params = service.authorize_request(&request, Administer)?;
    let (topic, channel) = params.get_topic_and_channel()?;
    let id = parse_optional(params, "id", parse_message_id)?;
    Ok(build_json_response(
        &json!({ "redriven": service.redrive_channel(topic, channel, id).await? }),
    ))
}
