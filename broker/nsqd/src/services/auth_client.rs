//! The client of the auth servers, which return the permissions for an AUTH secret.

mod request;

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Context;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::config::{AccessOptions, AuthMethod, AuthServer};
use crate::services::OutboundHttp;
pub use nsq_auth::Grant;
pub use request::AuthRequest;

/// The maximum length of a secret, which is sent in a URL and stored for the life of its
/// connection.
pub const MAX_SECRET_BYTES: usize = 16 << 10;

/// The maximum number of cached grants for HTTP clients.
const MAX_CACHED_GRANTS: usize = 1024;

/// No auth server returned a valid grant. The causes are logged, and not sent to the client.
#[derive(Debug, thiserror::Error)]
#[error("no auth server accepted the secret")]
pub struct AuthError;

/// Requests grants from the configured auth servers.
pub struct AuthClient {
    servers: Vec<AuthServer>,
    method: AuthMethod,
    http_client: Arc<OutboundHttp>,
    grant_cache: Mutex<HashMap<AuthRequest, Arc<Grant>>>,
}

impl std::fmt::Debug for AuthClient {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("AuthClient").finish_non_exhaustive()
    }
}

impl AuthClient {
    /// Creates a client, or returns `None` if AUTH is disabled.
    pub fn new(options: &AccessOptions, http_client: Arc<OutboundHttp>) -> Option<Self> {
        let (servers, method) =
            (options.auth_http_addresses.clone(), options.auth_http_request_method);
        (!servers.is_empty()).then(|| Self {
            servers,
            method,
            http_client,
            grant_cache: Mutex::default(),
        })
    }

    /// Tries each server in order, starting at a random index, until one returns a grant.
    pub async fn fetch_grant(&self, request: &AuthRequest) -> Result<Arc<Grant>, AuthError> {
        let start_index = fastrand::usize(..self.servers.len());
        for server in self.servers[start_index..].iter().chain(&self.servers[..start_index]) {
            match self.query_server(server, request).await {
                Ok(grant) => return Ok(Arc::new(grant)),
                Err(error) => tracing::warn!("AUTH: request to {server:?} failed: {error:#}"),
            }
        }
        Err(AuthError)
    }

    /// Returns a cached grant, or fetches one. HTTP requests have no session to store a grant in.
    pub async fn get_or_fetch_grant(&self, request: AuthRequest) -> Result<Arc<Grant>, AuthError> {
        if let Some(grant) = self
            .grant_cache
            .lock()
            .get(&request)
            .filter(|grant| grant.is_valid_at(Instant::now().into_std()))
        {
            return Ok(grant.clone());
        }
        let grant = self.fetch_grant(&request).await?;
        // Cache only grants with permissions, so that invalid secrets cannot evict valid ones.
        if grant.permission_count() > 0 {
            let mut grant_cache = self.grant_cache.lock();
            if grant_cache.len() >= MAX_CACHED_GRANTS {
                grant_cache.retain(|_, grant| {
                    grant.is_valid_at(Instant::now().into_std()) && fastrand::u8(..4) > 0
                });
            }
            grant_cache.insert(request, grant.clone());
        }
        Ok(grant)
    }

    async fn query_server(
        &self,
        server: &AuthServer,
        request: &AuthRequest,
    ) -> anyhow::Result<Grant> {
        let url = server.url().context("--auth-http-address is empty")?;
        let separator = if url.query().is_some() { '&' } else { '?' };
        let (url, body) = match self.method {
            AuthMethod::Get => {
                (format!("{url}{separator}{}", request.to_query_string()).parse()?, None)
            }
            AuthMethod::Post => (url.clone(), Some(request.to_json())),
        };
        let response = self.http_client.fetch_json(url, body).await?;
        Ok(Grant::new(response, Instant::now().into_std())?)
    }
}
