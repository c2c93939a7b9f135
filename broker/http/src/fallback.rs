//! Responses to requests that match no route.

use axum::Router;
use axum::http::{Method, StatusCode, Uri, header};
use axum::response::IntoResponse;

use crate::{ApiError, ApiResult};

/// Adds NSQ's responses for unknown paths and methods. Apply it after the last route.
pub fn with_fallbacks<S: Clone + Send + Sync + 'static>(router: Router<S>) -> Router<S> {
    router.fallback(redirect_to_canonical_path).method_not_allowed_fallback(async || {
        ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "METHOD_NOT_ALLOWED")
    })
}

/// Redirects as Go's router does: `/ping/` to `/ping`, and `//lookup`, which a base URL with a
/// trailing slash produces, to `/lookup`.
async fn redirect_to_canonical_path(method: Method, uri: Uri) -> ApiResult {
    let segments = uri.path().split('/').filter(|segment| !segment.is_empty());
    let path = String::from_iter(segments.flat_map(|segment| ["/", segment])).to_lowercase();
    // No route contains other characters, and some of them could redirect to another host.
    let is_route = path.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/_".contains(&byte));
    if !is_route || path.is_empty() || path == uri.path() {
        return Err(ApiError::new(StatusCode::NOT_FOUND, "NOT_FOUND"));
    }
    let status = match method {
        Method::GET => StatusCode::MOVED_PERMANENTLY,
        _ => StatusCode::TEMPORARY_REDIRECT,
    };
    let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
    Ok((status, [(header::LOCATION, path + &query)]).into_response())
}
