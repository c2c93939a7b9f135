use std::net::IpAddr;
use std::path::{Path, PathBuf};

use axum::http::request::Parts;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, Method, header};
use nsq_net::SocketAddrs;
use subtle::ConstantTimeEq;

use super::ApiError;

/// The clients that may make admin requests, which delete data or change the configuration.
#[derive(Clone, Debug)]
pub enum AdminAccess {
    /// No client.
    DenyAll,
    /// Clients on a loopback connection.
    Loopback,
    /// Loopback clients, and clients with the bearer token in this file. The file is read for each
    /// request, so the token can be rotated without a restart.
    LoopbackOrToken(PathBuf),
    /// Only clients with the bearer token in this file. No client if there is no file.
    Token(Option<PathBuf>),
    /// Every client except browsers.
    AllowAll,
}

impl AdminAccess {
    /// Fails with 403 unless `request` may make admin requests.
    pub fn check(&self, request: &Parts) -> Result<(), ApiError> {
        reject_browsers(&request.headers)?;
        let is_local = request.extensions.get::<SocketAddrs>().is_some_and(SocketAddrs::is_local)
            && !may_be_dns_rebinding(request);
        let detail = match self {
            Self::AllowAll => return Ok(()),
            Self::Loopback | Self::LoopbackOrToken(_) if is_local => return Ok(()),
            Self::LoopbackOrToken(file) | Self::Token(Some(file))
                if has_valid_token(&request.headers, file) =>
            {
                return Ok(());
            }
            Self::Token(_) => {
                "with AUTH enabled, this request requires the token in nsqd's --admin-token-file as \
                 'Authorization: Bearer', or nsqd's --allow-remote-admin"
            }
            Self::DenyAll => "sidecars do not accept admin requests; send this request to a hub",
            Self::Loopback => {
                "this request requires a loopback connection, or nsqd's --allow-remote-admin"
            }
            Self::LoopbackOrToken(_) => {
                "this request requires a loopback connection, or the admin token as 'Authorization: Bearer'"
            }
        };
        Err(ApiError::forbidden(detail))
    }
}

/// Whether `request` may come from a page whose DNS name was rebound to loopback. Such a GET has no
/// `Origin` and the page can read the response, so only the `Host` header reveals it.
fn may_be_dns_rebinding(request: &Parts) -> bool {
    let is_trusted = |host: Authority| {
        let name = host.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost") || name.parse::<IpAddr>().is_ok()
    };
    let host = request.headers.get(header::HOST).filter(|_| request.method == Method::GET);
    host.is_some_and(|host| !Authority::try_from(host.as_bytes()).is_ok_and(is_trusted))
}

/// Returns the token of an `Authorization: Bearer` header.
pub fn get_bearer_token(headers: &HeaderMap) -> Option<&[u8]> {
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.as_bytes().split_at_checked(7)?;
    (scheme.eq_ignore_ascii_case(b"Bearer ") && !token.is_empty()).then_some(token)
}

fn has_valid_token(headers: &HeaderMap, file: &Path) -> bool {
    let Some(client_token) = get_bearer_token(headers) else { return false };
    match std::fs::read(file) {
        Ok(token) => client_token.ct_eq(token.trim_ascii()).into(),
        Err(error) => {
            tracing::error!(%error, file = %file.display(), "cannot read the admin token");
            false
        }
    }
}

/// Fails with 403 if there is an `Origin` header, which browsers send with every POST and PUT. The
/// API ports serve no pages, so every origin is foreign, even after DNS rebinding.
pub fn reject_browsers(headers: &HeaderMap) -> Result<(), ApiError> {
    if headers.contains_key(header::ORIGIN) {
        return Err(ApiError::forbidden(
            "requests from a browser (with an Origin header) are not allowed",
        ));
    }
    Ok(())
}
