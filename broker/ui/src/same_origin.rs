//! Protects the UI against cross-site request forgery and DNS rebinding.

use axum::extract::Request;
use axum::http::uri::Authority;
use axum::http::{HeaderValue, header};
use axum::middleware::Next;
use axum::response::Response;
use nsq_http::ApiError;

/// Trusted Types make it an error to insert a string into the page as HTML.
const CSP_HEADER: &str = "default-src 'self'; base-uri 'none'; form-action 'none'; \
                      frame-ancestors 'none'; require-trusted-types-for 'script'";

/// Middleware that rejects cross-origin requests and hosts other than loopback, and adds security
/// headers to the response.
pub async fn enforce_same_origin(mut request: Request, next: Next) -> Result<Response, ApiError> {
    // The handlers reject every request with an `Origin`, so it is checked and removed here.
    let origin = request.headers_mut().remove(header::ORIGIN);
    let headers = request.headers();
    let get_header = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let Some(host) = get_header("host").filter(|host| is_loopback_host(host)) else {
        return Err(ApiError::forbidden("open the UI as localhost, 127.0.0.1 or [::1]"));
    };
    // A link on another site may open `/`, because that request has no side effects.
    let is_cross_origin = origin.is_some_and(|origin| origin != format!("http://{host}"))
        || (request.uri().path() != "/"
            && !matches!(get_header("sec-fetch-site"), None | Some("same-origin" | "none")));
    if is_cross_origin {
        return Err(ApiError::forbidden("cross-origin requests to the UI are not allowed"));
    }

    let mut response = next.run(request).await;
    for (name, value) in [
        (header::CONTENT_SECURITY_POLICY, CSP_HEADER),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    Ok(response)
}

/// Any other host name could be a DNS rebinding attack. The port is not checked, because port
/// forwarding changes it.
fn is_loopback_host(host: &str) -> bool {
    let is_loopback = |host: Authority| matches!(host.host(), "localhost" | "127.0.0.1" | "[::1]");
    host.parse().is_ok_and(is_loopback)
}
