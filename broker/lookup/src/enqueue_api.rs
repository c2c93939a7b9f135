//! `/messages/enqueue`, with which `nsqctl drain` adds messages to one channel.

use std::sync::Arc;
use std::time::Duration;

use axum::body::to_bytes;
use axum::extract::{Request, State};
use axum::routing::{MethodRouter, post};
use nsq_auth::Action;
use nsq_catalog::{AdminError, CatalogKey};
use nsq_http::{ApiResult, build_text_response};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::{Brokers, LookupService, LookupState};

/// Twice the default message size. In base64 it fits the control frames of a hub with 48 MiB.
const MAX_BODY_BYTES: usize = 2 << 20;
/// Bounds the memory, since a request needs about four times its body.
const MAX_CONCURRENT_REQUESTS: usize = 4;
/// How long a stalled client can hold one of those.
const BODY_TIMEOUT: Duration = Duration::from_secs(20);

/// Creates the route's handler.
pub fn create_enqueue_route<B: Brokers>() -> MethodRouter<Arc<LookupService<B>>> {
    let permits = Arc::new(Semaphore::new(MAX_CONCURRENT_REQUESTS));
    post(move |service: LookupState<B>, request: Request| {
        enqueue_messages(service, request, permits)
    })
}

async fn enqueue_messages<B: Brokers>(
    State(service): LookupState<B>,
    request: Request,
    permits: Arc<Semaphore>,
) -> ApiResult {
    let (parts, body) = request.into_parts();
    // The owner of a channel may lack the right to publish to its topic.
    service.authorize_request(&parts, Action::Publish)?;
    let params = service.authorize_request(&parts, Action::Administer)?;
    let topic = params.get_valid_topic("INVALID_ARG_TOPIC")?;
    let key = CatalogKey::new(&topic, params.get("channel").as_deref());
    if !key.is_valid() || key.is_ephemeral() {
        let cause = "topic and channel must be valid names, and not ephemeral".to_owned();
        return Err(AdminError::Invalid(cause).into());
    }

    let permit = permits.acquire_owned().await;
    let bodies = timeout(BODY_TIMEOUT, to_bytes(body, MAX_BODY_BYTES)).await.map_err(|_| {
        AdminError::Unavailable(format!("the body did not arrive within {BODY_TIMEOUT:?}"))
    })?;
    let bodies = bodies.map_err(|error| {
        AdminError::Invalid(format!("expected a body of at most {MAX_BODY_BYTES} bytes: {error}"))
    })?;
    // A separate task, so that a client that disconnects frees no permit while its body is queued.
    let task = tokio::spawn(async move {
        let _permit = permit;
        service.enqueue_messages(key, &bodies).await
    });
    task.await.expect("the task is never aborted")?;
    Ok(build_text_response("OK"))
}
