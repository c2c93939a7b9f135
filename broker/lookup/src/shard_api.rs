//! The routes that list shards and force a promotion. Go NSQ does not have them.

use std::str::FromStr;
use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::request::Parts;
use axum::response::Response;
use axum::routing::{get, post};
use nsq_auth::Principal;
use nsq_catalog::AdminError;
use nsq_http::{AdminAccess, ApiResult, Params, build_json_response};
use serde_json::json;

use crate::message_params::parse_optional;
use crate::{Brokers, LookupService, LookupState, Promotion, ReplicationSummary};

/// Builds the router of `/shards`, and of `/shard/promote`, which requires admin access.
pub fn build_shard_routes<B: Brokers>(brokers: Arc<B>, access: AdminAccess) -> Router {
    Router::new()
        .route("/shards", get(list_shards))
        .route("/shard/promote", post(force_promotion))
        .with_state(Arc::new(LookupService::new(brokers, access)))
}

async fn list_shards<B: Brokers>(State(service): LookupState<B>, request: Parts) -> Response {
    let ReplicationSummary { mut shards, are_records_lost, .. } = service.summarize_replication();
    // An error can have the path of another tenant's topic.
    if request
        .extensions
        .get()
        .is_some_and(|caller: &Principal| *caller != Principal::Administrator)
    {
        let replicas = shards.iter_mut().flat_map(|shard| &mut shard.replicas);
        for error in replicas.filter_map(|replica| replica.error.as_mut()) {
            *error = "an error that only the cluster's administrators may read".to_owned();
        }
    }
    build_json_response(&json!({ "shards": shards, "are_records_lost": are_records_lost }))
}

async fn force_promotion<B: Brokers>(State(service): LookupState<B>, request: Parts) -> ApiResult {
    let params = service.authorize_admin(&request)?;
    let promotion = Promotion {
        shard: parse_integer(params, "shard")?,
        hub: parse_integer(params, "hub")?,
        version: parse_integer(params, "version")?,
    };
    Ok(build_json_response(&service.force_promotion(promotion).await?))
}

fn parse_integer<T: FromStr>(params: Params, name: &str) -> Result<T, AdminError> {
    let parse = |text: &str| {
        text.parse().map_err(|_| format!("expected an unsigned integer, not {text:?}"))
    };
    parse_optional(params, name, parse)?
        .ok_or_else(|| AdminError::Invalid(format!("{name}: this parameter is required")))
}
