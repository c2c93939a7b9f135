//! `/findings`: the diagnosis, limited to the caller's own topics, channels and sidecars.

use std::sync::Arc;

use axum::http::Uri;
use axum::routing::get;
use axum::{Extension, Router};
use nsq_auth::{Action, Principal};
use nsq_diagnosis::{Scope, Tenant};
use nsq_http::{ApiError, ApiResult, Params, build_json_response};
use nsq_lookup::{Brokers, diagnose_brokers};

use crate::registry::BrokerRegistry;

/// Creates the router of `/findings`, for callers that may read messages if `is_editor`.
pub fn create_findings_route(registry: Arc<BrokerRegistry>, is_editor: bool) -> Router {
    let list_findings =
        async move |Extension(principal): Extension<Principal>, uri: Uri| -> ApiResult {
            let (topic, owners) = (Params::parse(&uri)?.get("topic"), registry.get_owners());
            let is_visible = |topic: &str, channel: Option<&str>| match channel {
                Some(_) => owners.is_administrator(&principal, topic, channel),
                None => owners.is_topic_visible(&principal, topic),
            };
            if let Some(topic) = topic.as_deref().filter(|topic| !is_visible(topic, None)) {
                (registry.authorize(&principal, Action::Administer, topic, None))
                    .map_err(|denial| ApiError::forbidden(denial.to_string()))?;
            }
            let namespace = principal.namespace().unwrap_or_default();
            let tenant = Some(Tenant { namespace, is_visible: &is_visible });
            let scope = Scope { topic: topic.as_deref(), tenant, includes_keys: is_editor };
            Ok(build_json_response(&diagnose_brokers(&*registry, scope)))
        };
    Router::new().route("/findings", get(list_findings))
}
