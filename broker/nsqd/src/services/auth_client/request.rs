//! The query that is sent to an auth server.

use std::net::IpAddr;

use nsq_net::SocketAddrs;

use crate::services::TlsHandshake;

/// The client attributes that are sent to an auth server. It contains the secret, so it does not
/// implement `Debug`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct AuthRequest {
    secret: Vec<u8>,
    /// `None` on a unix socket.
    remote_ip: Option<IpAddr>,
    /// `None` without TLS.
    common_name: Option<String>,
}

impl AuthRequest {
    /// Describes a client that presented `secret`.
    pub fn new(secret: &[u8], addresses: &SocketAddrs, tls: Option<&TlsHandshake>) -> Self {
        Self {
            secret: secret.to_owned(),
            remote_ip: (*addresses != SocketAddrs::LOOPBACK).then(|| addresses.remote.ip()),
            common_name: tls.map(|tls| tls.common_name.clone()),
        }
    }

    fn collect_fields(&self) -> [(&'static str, Vec<u8>); 4] {
        [
            ("common_name", self.common_name.clone().unwrap_or_default().into()),
            ("remote_ip", self.remote_ip.map(|ip| ip.to_string()).unwrap_or_default().into()),
            ("secret", self.secret.clone()),
            ("tls", self.common_name.is_some().to_string().into()),
        ]
    }

    /// Encodes the request as the query string of a GET.
    pub(super) fn to_query_string(&self) -> String {
        let encode_field = |(name, value): (_, Vec<u8>)| {
            format!("{name}={}", String::from_iter(form_urlencoded::byte_serialize(&value)))
        };
        self.collect_fields().map(encode_field).join("&")
    }

    /// Encodes the request as the body of a POST. As in Go nsqd, each value is a one-element list.
    pub(super) fn to_json(&self) -> String {
        let encode_field = |(name, value): (_, Vec<u8>)| {
            (name, vec![String::from_utf8_lossy(&value).into_owned()])
        };
        serde_json::Value::from_iter(self.collect_fields().map(encode_field)).to_string()
    }
}
