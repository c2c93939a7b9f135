//! Middleware for the endpoints whose responses may be large.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::Uri;
use axum::middleware::Next;
use nsq_catalog::AdminError;
use nsq_http::{ApiResult, Params};
use nsq_memory::MemoryPressure;
use tokio::time::{Instant, sleep};

use crate::Host;

/// Longer than the stall timeout, so that stalled clients are closed in the meantime.
const MEMORY_WAIT_TIMEOUT: Duration = Duration::from_secs(3);

/// Delays a request while memory pressure is `High`, and then rejects it if that is `Critical`.
/// Responses about all topics are built one at a time, so that each check counts the previous one.
/// The handler gets that lock as an `Option<BulkQueryGuard>` extension.
pub async fn wait_for_memory(
    State(host): State<Arc<Host>>,
    mut request: Request,
    next: Next,
) -> ApiResult {
    let (start_time, memory) = (Instant::now(), host.local().memory());
    let guard = match has_topic_filter(request.uri()) {
        true => None,
        false => Some(host.lock_bulk_queries().await),
    };
    request.extensions_mut().insert(guard.clone());
    while memory.has_reached(MemoryPressure::High) && start_time.elapsed() < MEMORY_WAIT_TIMEOUT {
        sleep(MEMORY_WAIT_TIMEOUT / 100).await;
    }
    memory
        .check_below(MemoryPressure::Critical)
        .map_err(|error| AdminError::Unavailable(error.to_string()))?;
    Ok(next.run(request).await)
}

/// Whether `uri` selects one topic.
fn has_topic_filter(uri: &Uri) -> bool {
    Params::parse(uri).is_ok_and(|params| params.get("topic").is_some_and(|name| !name.is_empty()))
}
