//! The flags for TLS and AUTH.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use serde::Serialize;

use super::AuthServer;

/// Options for TLS on the client ports.
#[derive(Clone, Debug, Args, Serialize)]
pub struct TlsOptions {
    /// The broker's certificate chain, in PEM. It is reloaded when it changes
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// The certificate's private key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// The CA certificates for verifying clients and auth servers [default: the system's]
    #[arg(long, value_name = "FILE")]
    pub tls_root_ca_file: Option<PathBuf>,
    /// Require a client certificate, which implies --tls-required
    #[arg(long, value_name = "POLICY", value_enum)]
    pub tls_client_auth_policy: Option<ClientAuth>,
    /// Reject clients without TLS: true, false, or tcp-https to exempt the HTTP port
    #[arg(long, value_name = "WHERE", value_parser = parse_tls_required, default_value = "false")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[serde(skip)]
    tls_required: TlsRequired,
    /// The minimum TLS version. Versions below tls1.2 are treated as tls1.2
    #[arg(long, value_name = "VERSION", value_enum, ignore_case = true, default_value = "tls1.2")]
    #[serde(skip)]
    pub tls_min_version: TlsVersion,
}

/// Whether a required client certificate is also verified.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum ClientAuth {
    Require,
    RequireVerify,
}

/// The ports that require TLS. The discriminants are the numbers that `/config` returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TlsRequired {
    Nowhere,
    ExceptHttp,
    Everywhere,
}

/// A TLS version. The discriminants are the protocol's version numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, ValueEnum)]
pub enum TlsVersion {
    #[value(name = "tls1.0", alias = "ssl3.0")]
    Tls10 = 0x301,
    #[value(name = "tls1.1")]
    Tls11,
    #[value(name = "tls1.2")]
    Tls12,
    #[value(name = "tls1.3")]
    Tls13,
}

impl TlsOptions {
    /// The effective requirement: a client certificate policy implies TLS on all ports.
    pub fn required(&self) -> TlsRequired {
        match self.tls_required {
            TlsRequired::Nowhere if self.tls_client_auth_policy.is_some() => {
                TlsRequired::Everywhere
            }
            required => required,
        }
    }
}

fn parse_tls_required(text: &str) -> Result<TlsRequired, String> {
    match nsq_flags::parse_boolean(text) {
        Ok(true) => Ok(TlsRequired::Everywhere),
        Ok(false) => Ok(TlsRequired::Nowhere),
        Err(_) if text.eq_ignore_ascii_case("tcp-https") => Ok(TlsRequired::ExceptHttp),
        Err(_) => Err("it must be true, false or tcp-https".to_owned()),
    }
}

/// Options for AUTH and for administrative requests.
#[derive(Clone, Debug, Args, Serialize)]
pub struct AccessOptions {
    /// Accept administrative requests (delete, empty, pause, configure) from any host, not only from loopback
    #[arg(long, conflicts_with = "role")]
    pub allow_remote_admin: bool,
    /// A file with a token that authorizes administrative requests, sent as `Authorization: Bearer`
    #[arg(long, value_name = "FILE")]
    pub admin_token_file: Option<PathBuf>,
    /// An auth server, as HOST:PORT or a URL, which enables AUTH. An empty value also enables it, and rejects every secret. It may be repeated
    #[arg(long = "auth-http-address", value_name = "SERVER")]
    pub auth_http_addresses: Vec<AuthServer>,
    /// The HTTP method for requests to auth servers
    #[arg(long, value_name = "METHOD", value_enum, ignore_case = true, default_value = "get")]
    pub auth_http_request_method: AuthMethod,
    /// Exempt HTTP from AUTH: anyone may publish and create, and loopback may administer
    #[arg(long)]
    pub allow_unauthenticated_http: bool,
}

/// The HTTP method of a request to an auth server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum AuthMethod {
    Get,
    Post,
}
