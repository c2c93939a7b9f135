//! The admin UI: serves the files in `static/`, and the JSON API that they call.

mod api;
mod assets;
mod overview;
mod same_origin;

use std::sync::Arc;

use axum::{Router, middleware};
use nsq_http::{AdminAccess, with_fallbacks};
use nsq_lookup::Brokers;

/// Builds the router of the UI for the cluster `cluster_name`. Serve it with [`nsq_http::serve`].
pub fn create_router<B: Brokers>(
    brokers: Arc<B>,
    access: AdminAccess,
    cluster_name: &str,
) -> Router {
    let routes =
        assets::build_router().nest("/api", api::build_router(brokers, access, cluster_name));
    with_fallbacks(routes).layer(middleware::from_fn(same_origin::enforce_same_origin))
}
