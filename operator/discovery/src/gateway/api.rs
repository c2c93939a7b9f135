//! The HTTP API inside a tunnel.

use std::sync::Arc;

use axum::extract::State;
use axum::http::request::Parts;
use axum::routing::{get, post};
use axum::{Extension, Router};
use nsq_api::config_map::Membership;
use nsq_auth::Principal;
use nsq_catalog::Action;
use nsq_http::{
    AdminAccess, ApiError, ApiResult, Params, build_json_response, build_text_response,
    with_fallbacks,
};
use nsq_lookup::{Brokers, LookupService, build_message_routes, build_shard_routes};
use nsq_peer::AdminInterface;
use serde_json::json;
use tokio::sync::watch;

use super::authenticator::Caller;
use super::can_i::create_can_i_route;
use super::findings::create_findings_route;
use super::stats::create_stats_route;
use crate::events::EventSender;
use crate::registry::BrokerRegistry;

/// Why a viewer's request is denied.
pub const VIEWER_DENIAL: &str =
    "this request requires an AccessTicket, which the roles edit and admin may create";

type RegistryState = State<Arc<BrokerRegistry>>;

/// The routes of each role. They take the caller from the request's [`Principal`].
pub struct GatewayApi {
    viewer_routes: Router,
    editor_routes: Router,
}

impl GatewayApi {
    /// Creates the routes over `registry`.
    pub fn new(
        registry: Arc<BrokerRegistry>,
        membership: watch::Receiver<Membership>,
        events: EventSender,
    ) -> Self {
        let get_hub_count = async |State(registry): RegistryState| {
            build_json_response(&registry.get_desired_state().hubs)
        };
        let read_routes = Router::new()
            .route("/hub-count", get(get_hub_count))
            .route("/topics", get(list_topics))
            .with_state(registry.clone())
            .merge(create_stats_route(registry.clone()))
            .merge(create_can_i_route(registry.clone(), membership, AdminAccess::DenyAll))
            .merge(build_shard_routes(registry.clone(), AdminAccess::DenyAll));
        let admin_routes = create_change_routes()
            .with_state(registry.clone())
            .merge(build_message_routes(registry.clone(), AdminAccess::DenyAll));
        let admin_routes = events.add_audit_layer(admin_routes, AdminInterface::Gateway);
        Self {
            viewer_routes: read_routes
                .clone()
                .merge(create_findings_route(registry.clone(), false))
                .fallback(async || ApiError::forbidden(VIEWER_DENIAL)),
            editor_routes: with_fallbacks(
                read_routes.merge(admin_routes).merge(create_findings_route(registry, true)),
            ),
        }
    }

    /// Returns the routes of a tunnel of `caller`.
    pub fn create_router(&self, caller: Caller) -> Router {
        let routes = if caller.is_editor { &self.editor_routes } else { &self.viewer_routes };
        Router::new().fallback_service(routes.clone()).layer(Extension(caller.principal))
    }
}

/// Creates the routes that a hub has for these actions.
fn create_change_routes() -> Router<Arc<BrokerRegistry>> {
    let actions = [
        ("delete", Action::Delete),
        ("empty", Action::Empty),
        ("pause", Action::Pause),
        ("unpause", Action::Unpause),
    ];
    let mut routes = Router::new();
    for (verb, action) in actions {
        for (noun, has_channel) in [("topic", false), ("channel", true)] {
            let handler = move |registry, principal, request| {
                apply_change(registry, principal, request, action, has_channel)
            };
            routes = routes.route(&format!("/{noun}/{verb}"), post(handler));
        }
    }
    routes
}

async fn apply_change(
    State(registry): RegistryState,
    Extension(principal): Extension<Principal>,
    request: Parts,
    action: Action,
    has_channel: bool,
) -> ApiResult {
    let params = Params::parse(&request.uri)?;
    let topic = params.get_valid_topic("INVALID_ARG_TOPIC")?;
    let channel = has_channel.then(|| params.get_topic_and_channel()).transpose()?;
    let channel = channel.map(|(_, channel)| channel);
    (registry.authorize(&principal, nsq_auth::Action::Administer, &topic, channel.as_deref()))
        .map_err(|denial| ApiError::forbidden(denial.to_string()))?;
    let service = LookupService::new(registry, AdminAccess::DenyAll);
    if action == Action::Delete && !has_channel {
        service.authorize_all_channels(&request, &topic)?;
    }
    service.apply_change(action, &topic, channel).await?;
    Ok(build_text_response(""))
}

async fn list_topics(
    State(registry): RegistryState,
    Extension(principal): Extension<Principal>,
) -> ApiResult {
    let owners = registry.get_owners();
    Ok(build_json_response(&json!({ "topics": owners.list_visible_topics(&principal) })))
}

#[cfg(test)]
mod tests;
