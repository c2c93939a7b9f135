//! The HTTP client for requests to auth servers and nsqlookupd.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use axum::http::header::{ACCEPT, CONNECTION, CONTENT_TYPE};
use axum::http::{Request, StatusCode, Uri};
use nsq_client::{Dialer, HttpClient, Stream, TcpDialer, TlsSettings};
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use crate::config::{AuthServer, Options, TlsVersion};

const MAX_RESPONSE_BYTES: usize = 4 << 20;

/// Makes outgoing connections and requests, with the configured timeouts and CA certificates.
#[derive(Debug)]
pub struct OutboundHttp {
    http: HttpClient,
    connect_timeout: Duration,
}

impl OutboundHttp {
    /// Creates a client. Fails if an auth server uses HTTPS and the CA certificates cannot be
    /// loaded.
    pub fn new(options: &Options) -> anyhow::Result<Self> {
        let zero_to_unlimited =
            |duration: Duration| if duration.is_zero() { Duration::MAX } else { duration };
        let connect_timeout = zero_to_unlimited(options.integration.http_client_connect_timeout);
        let request_timeout = zero_to_unlimited(options.integration.http_client_request_timeout);
        let http = HttpClient::new(Arc::new(TcpDialer), connect_timeout, request_timeout);
        let mut http = http.with_max_response_bytes(MAX_RESPONSE_BYTES);
        if options.access.auth_http_addresses.iter().any(AuthServer::is_https) {
            let settings = TlsSettings {
                roots: options.tls.tls_root_ca_file.clone(),
                requires_tls13: options.tls.tls_min_version == TlsVersion::Tls13,
                ..TlsSettings::default()
            };
            http = http.with_tls(&settings).context("--tls-root-ca-file")?;
        }
        Ok(Self { http, connect_timeout })
    }

    /// Opens a TCP connection to `address`.
    pub async fn connect(&self, address: &str) -> anyhow::Result<Stream> {
        Ok(timeout(self.connect_timeout, TcpDialer.dial(address))
            .await
            .with_context(|| format!("cannot connect within {:?}", self.connect_timeout))??)
    }

    /// Sends a POST if there is a `body` and a GET otherwise, and parses the JSON response. Errors
    /// quote neither the request nor the response, since both may contain secrets.
    pub async fn fetch_json<T: DeserializeOwned>(
        &self,
        url: Uri,
        body: Option<String>,
    ) -> anyhow::Result<T> {
        let request = match body {
            Some(_) => Request::post(url).header(CONTENT_TYPE, "application/json"),
            None => Request::get(url),
        };
        // Do not reuse connections: the server may close an idle one during a request, which would
        // fail a client's AUTH.
        let request =
            request.header(ACCEPT, "application/vnd.nsq; version=1.0").header(CONNECTION, "close");
        let (status, response_body) =
            self.http.send(request.body(body.unwrap_or_default().into())?).await?;
        ensure!(status == StatusCode::OK, "unexpected HTTP status {status}");
        serde_json::from_slice(&response_body).map_err(|error| {
            let (line, column) = (error.line(), error.column());
            anyhow!("invalid JSON response at line {line}, column {column}")
        })
    }
}
