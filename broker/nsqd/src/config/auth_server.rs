//! The value of `--auth-http-address`.

use std::fmt;
use std::str::FromStr;

use axum::http::Uri;
use axum::http::uri::Scheme;
use nsq_client::HttpClient;
use serde::Serialize;

/// An auth server's address. The URL may contain a password or a token, so `Debug` prints only its
/// host and port.
#[derive(Clone, Serialize)]
#[serde(transparent)]
pub struct AuthServer {
    original_text: String,
    /// `None` for an empty address. As in Go nsqd, that still enables AUTH, so that a template with
    /// an unset variable does not leave the broker unprotected.
    #[serde(skip)]
    url: Option<Uri>,
}

impl AuthServer {
    /// The URL to query, or `None` if the address is empty.
    pub fn url(&self) -> Option<&Uri> {
        self.url.as_ref()
    }

    /// Whether the scheme is `https`.
    pub fn is_https(&self) -> bool {
        self.url.as_ref().and_then(Uri::scheme) == Some(&Scheme::HTTPS)
    }

    /// Whether the flag's value is the empty string.
    pub fn is_empty(&self) -> bool {
        self.url.is_none()
    }
}

impl FromStr for AuthServer {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.is_empty() {
            return Ok(Self { original_text: String::new(), url: None });
        }
        let url =
            if text.contains("://") { text.to_owned() } else { format!("http://{text}/auth") };
        let is_valid = |url: &Uri| {
            let authority = url.authority().map_or("", |authority| authority.as_str());
            let has_no_port = url.host() == authority.rsplit('@').next();
            matches!(url.scheme_str(), Some("http" | "https"))
                && (has_no_port || url.port().is_some())
        };
        let url = url.parse().ok().filter(is_valid);
        let url = url.ok_or("it must be HOST:PORT, or an http or https URL")?;
        Ok(Self { original_text: text.to_owned(), url: Some(url) })
    }
}

impl fmt::Debug for AuthServer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(
            &self.url.as_ref().map_or_else(|| "\"\"".to_owned(), HttpClient::format_host_port),
        )
    }
}
