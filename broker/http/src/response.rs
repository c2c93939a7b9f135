//! Successful responses, with the headers that NSQ clients expect.

use axum::body::Body;
use axum::http::{HeaderName, HeaderValue, header};
use axum::response::Response;
use serde::Serialize;

use crate::ApiError;

/// The result of a request handler.
pub type ApiResult = Result<Response, ApiError>;

/// Returns a 200 response with a plain text `body`.
pub fn build_text_response(body: impl Into<Body>) -> Response {
    build_response("text/plain; charset=utf-8", body.into())
}

/// Returns a 200 response with `value` as its JSON body.
pub fn build_json_response(value: &impl Serialize) -> Response {
    let body = serde_json::to_vec(value).expect("response maps have only string keys");
    build_response("application/json; charset=utf-8", body.into())
}

fn build_response(content_type: &'static str, body: Body) -> Response {
    // Without this header go-nsq expects an older envelope, and finds no producers.
    static NSQ_CONTENT_TYPE: HeaderName = HeaderName::from_static("x-nsq-content-type");
    let mut response = Response::new(body);
    let headers = response.headers_mut();
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    headers.insert(&NSQ_CONTENT_TYPE, HeaderValue::from_static("nsq; version=1.0"));
    response
}
