//! An HTTP/1.1 client with connection reuse, over any [`Dialer`].

mod connector;

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::header::{ACCEPT, AUTHORIZATION, HeaderName, HeaderValue};
use hyper::http::uri::Scheme;
use hyper::{HeaderMap, Method, Request, StatusCode, Uri};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio_rustls::TlsConnector;

use self::connector::Connector;
use crate::tls::TlsSettings;
use crate::{Dialer, with_timeout};

/// Far above the size of `/stats` for ten thousand channels.
const MAX_RESPONSE_BYTES: usize = 256 << 20;

/// An error response of NSQ's HTTP API.
#[derive(Debug, Default, Deserialize, thiserror::Error)]
#[error("{} ({status})", detail.as_ref().unwrap_or(message))]
pub struct ApiError {
    #[serde(skip)]
    pub status: StatusCode,
    /// The machine-readable error code, such as `TOPIC_NOT_FOUND`.
    pub message: String,
    detail: Option<String>,
}

/// Returns `path` followed by `params` as a URL-encoded query string.
pub fn build_target(path: &str, params: &[(&str, &str)]) -> String {
    let mut target = form_urlencoded::Serializer::for_suffix(format!("{path}?"), path.len() + 1);
    target.extend_pairs(params).finish()
}

/// An HTTP client for NSQ's API and for arbitrary URLs. Clones share a connection pool.
#[derive(Clone)]
pub struct HttpClient {
    client: Client<Connector, Full<Bytes>>,
    tls: Arc<OnceLock<anyhow::Result<TlsConnector>>>,
    request_timeout: Duration,
    max_response_bytes: usize,
    /// Sent with every request to NSQ's API.
    headers: HeaderMap,
}

impl HttpClient {
    /// Creates a client that opens its connections through `dial`.
    pub fn new(
        dial: Arc<dyn Dialer>,
        connect_timeout: Duration,
        request_timeout: Duration,
    ) -> Self {
        let tls = Arc::<OnceLock<_>>::default();
        let connector = Connector::new(dial, connect_timeout, tls.clone());
        let accept = HeaderValue::from_static("application/vnd.nsq; version=1.0");
        let headers = HeaderMap::from_iter([(ACCEPT, accept)]);
        let client = Client::builder(TokioExecutor::new()).build(connector);
        Self { client, tls, request_timeout, max_response_bytes: MAX_RESPONSE_BYTES, headers }
    }

    /// Rejects response bodies longer than `bytes`.
    pub fn with_max_response_bytes(self, bytes: usize) -> Self {
        Self { max_response_bytes: bytes, ..self }
    }

    /// Replaces the default TLS settings. Has no effect after the first `https` request.
    pub fn with_tls(self, settings: &TlsSettings) -> anyhow::Result<Self> {
        let connector = settings.build_connector()?;
        self.tls.get_or_init(|| Ok(connector));
        Ok(self)
    }

    /// Adds a header to every request to NSQ's API.
    pub fn with_header(mut self, name: HeaderName, value: &str) -> anyhow::Result<Self> {
        let value = value
            .parse()
            .with_context(|| format!("the header {name} must be a single line of text"))?;
        self.headers.insert(name, value);
        Ok(self)
    }

    /// Adds `token` as a bearer token to every request to NSQ's API.
    pub fn with_bearer_token(self, token: &str) -> anyhow::Result<Self> {
        self.with_header(AUTHORIZATION, &format!("Bearer {token}"))
    }

    /// Sends `request`, and returns the response's status and body. Errors include only the host
    /// and port, because the rest of a URL may contain secrets.
    pub async fn send(&self, request: Request<Bytes>) -> anyhow::Result<(StatusCode, Bytes)> {
        let (url, mut request) = (request.uri().clone(), request.map(Full::new));
        if let Some((user, _)) =
            url.authority().and_then(|authority| authority.as_str().rsplit_once('@'))
        {
            let mut credentials: Vec<_> = percent_decode_str(user).collect();
            credentials.extend((!user.contains(':')).then_some(b':'));
            let basic = format!("Basic {}", BASE64_STANDARD.encode(credentials)).parse()?;
            request.headers_mut().entry(AUTHORIZATION).or_insert(basic);
        }
        let exchange = async {
            let (head, body) =
                self.client.request(request).await.map_err(extract_root_cause)?.into_parts();
            let body = Limited::new(body, self.max_response_bytes).collect().await;
            Ok((head.status, body.map_err(anyhow::Error::from_boxed)?.to_bytes()))
        };
        let response = with_timeout("the request", self.request_timeout, exchange).await.flatten();
        response.with_context(|| format!("no response from {}", Self::format_host_port(&url)))
    }

    /// Returns the `host:port` of `url`.
    pub fn format_host_port(url: &Uri) -> String {
        let default_port = if url.scheme() == Some(&Scheme::HTTPS) { 443 } else { 80 };
        format!("{}:{}", url.host().unwrap_or_default(), url.port_u16().unwrap_or(default_port))
    }

    /// Sends a GET for `target` to the NSQ API at `address`, and parses the JSON response.
    pub async fn get<T: DeserializeOwned>(&self, address: &str, target: &str) -> anyhow::Result<T> {
        let response = self.send_api_request(Method::GET, address, target, Bytes::new()).await?;
        serde_json::from_slice(&response)
            .with_context(|| format!("cannot parse the response to {target}"))
    }

    /// Sends an empty POST for `target` to the NSQ API at `address`, and returns the response body.
    pub async fn post(&self, address: &str, target: &str) -> anyhow::Result<Bytes> {
        self.post_body(address, target, Bytes::new()).await
    }

    /// Like [`Self::post`], with `body`.
    pub async fn post_body(
        &self,
        address: &str,
        target: &str,
        body: Bytes,
    ) -> anyhow::Result<Bytes> {
        self.send_api_request(Method::POST, address, target, body).await
    }

    /// Sends a request to the NSQ API at `address`, which is `host:port` or a base URL.
    async fn send_api_request(
        &self,
        method: Method,
        address: &str,
        target: &str,
        body: Bytes,
    ) -> anyhow::Result<Bytes> {
        let scheme = if address.contains("://") { "" } else { "http://" };
        // Like go-nsq, keep the address's own parameters, such as an access token.
        let (base, params) = address.split_once('?').unwrap_or((address, ""));
        let separator = match params {
            "" => "",
            _ if target.contains('?') => "&",
            _ => "?",
        };
        let base = base.trim_end_matches('/').trim_end_matches("/lookup");
        let mut request = Request::builder()
            .method(method)
            .uri(format!("{scheme}{base}{target}{separator}{params}"))
            .body(body)?;
        *request.headers_mut() = self.headers.clone();
        let server = Self::format_host_port(request.uri());
        let (status, body) = self.send(request).await?;
        if status.is_success() {
            return Ok(body);
        }
        let unknown = |_| ApiError {
            message: "the response is not from NSQ's API".to_owned(),
            ..ApiError::default()
        };
        let error = ApiError { status, ..serde_json::from_slice(&body).unwrap_or_else(unknown) };
        bail!(anyhow::Error::from(error).context(format!("{server} rejected the request")))
    }
}

/// Omits all fields, because the headers may contain a token.
impl fmt::Debug for HttpClient {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("HttpClient").finish_non_exhaustive()
    }
}

/// Keeps only the root cause, dropping hyper's generic "client error (Connect)".
fn extract_root_cause(error: hyper_util::client::legacy::Error) -> anyhow::Error {
    anyhow!("{}", anyhow::Error::from(error).root_cause())
}
