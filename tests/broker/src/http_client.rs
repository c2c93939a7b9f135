//! A blocking HTTP client.

use std::net::SocketAddr;

use serde_json::Value;
use ureq::Agent;
use ureq::http::{HeaderMap, Request};

use crate::WAIT_TIMEOUT;

/// A client for one HTTP port.
pub struct HttpClient {
    address: SocketAddr,
    header: Option<(&'static str, String)>,
}

/// An HTTP response with a text body.
#[derive(Debug)]
pub struct Response {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: String,
}

impl Response {
    /// Asserts that the status is 200.
    #[track_caller]
    pub fn assert_ok(self) -> Self {
        assert_eq!(self.status, 200, "{}", self.body);
        self
    }

    /// The body, parsed as JSON.
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }
}

impl HttpClient {
    /// Creates a client for `address`.
    pub fn new(address: SocketAddr) -> Self {
        Self { address, header: None }
    }

    /// Sets one extra header for every request.
    pub fn with_header(self, name: &'static str, value: &str) -> Self {
        Self { header: Some((name, value.to_owned())), ..self }
    }

    /// Sends a GET request.
    #[track_caller]
    pub fn get(&self, target: &str) -> Response {
        self.request("GET", target, [])
    }

    /// Sends a POST request.
    #[track_caller]
    pub fn post(&self, target: &str, body: impl AsRef<[u8]>) -> Response {
        self.request("POST", target, body)
    }

    /// Sends a request on a new connection. `target` may contain the `#` of ephemeral names.
    #[track_caller]
    pub fn request(&self, method: &str, target: &str, body: impl AsRef<[u8]>) -> Response {
        let config = Agent::config_builder().proxy(None).http_status_as_error(false);
        let agent = config.timeout_global(Some(WAIT_TIMEOUT)).build().new_agent();
        let uri = format!("http://{}{}", self.address, target.replace('#', "%23"));
        let mut request = Request::builder().method(method).uri(uri);
        if let Some((name, value)) = &self.header {
            request = request.header(*name, value);
        }
        let response = match method {
            "GET" => agent.run(request.body(()).unwrap()),
            _ => agent.run(request.body(body.as_ref()).unwrap()),
        };
        let (head, mut body) = response.expect("the HTTP request failed").into_parts();
        let body = body.with_config().read_to_string().expect("cannot read the body as text");
        Response { status: head.status.as_u16(), headers: head.headers, body }
    }
}
