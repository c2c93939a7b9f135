//! Reads a request body, with limits on its size and on stalls.

use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::http::StatusCode;
use futures::{FutureExt, StreamExt};
use nsq_http::ApiError;
use tokio::time::timeout;

/// The maximum time between two chunks of a request body.
const BODY_TIMEOUT: Duration = Duration::from_secs(60);

/// Creates a 413 response with the error code `message`.
pub(super) const fn create_too_large_error(message: &'static str) -> ApiError {
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message)
}

/// Appends `body` to `bytes`, or fails with the error code `message` if it exceeds `limit`. The
/// buffer grows with the received data, so a false `Content-Length` allocates nothing.
pub(super) async fn read_body(
    body: Body,
    bytes: &mut Vec<u8>,
    limit: u64,
    message: &'static str,
) -> Result<(), ApiError> {
    if body.size_hint().lower() > limit {
        return Err(create_too_large_error(message));
    }
    let end = bytes.len() + limit as usize;
    let mut chunks = body.into_data_stream();
    let create_incomplete_error =
        || ApiError::bad_request("INVALID_REQUEST").with_detail("the request body is incomplete");
    while !chunks.is_end_stream() {
        // A small body arrives with the headers, so try to read it without creating a timer.
        let next = match chunks.next().now_or_never() {
            Some(next) => next,
            None => {
                timeout(BODY_TIMEOUT, chunks.next()).await.map_err(|_| create_incomplete_error())?
            }
        };
        let Some(chunk) = next else { break };
        let chunk: Bytes = chunk.map_err(|_| create_incomplete_error())?;
        if bytes.len() + chunk.len() > end {
            return Err(create_too_large_error(message));
        }
        bytes.extend_from_slice(&chunk);
    }
    Ok(())
}
