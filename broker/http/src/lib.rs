//! The HTTP server and the conventions of NSQ's APIs: parameters, responses and admin access.

mod admin_access;
mod api_error;
mod fallback;
mod fragment_escaper;
mod params;
mod request_scanner;
mod response;
mod server;

pub use admin_access::{AdminAccess, get_bearer_token, reject_browsers};
pub use api_error::ApiError;
pub use fallback::with_fallbacks;
pub use params::Params;
pub use response::{ApiResult, build_json_response, build_text_response};
pub use server::{serve, serve_connection};
