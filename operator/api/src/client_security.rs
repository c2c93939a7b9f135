//! The access control, TLS and AUTH settings of an NsqCluster.

use kube::core::Rule;
use nsq_settings::syntax;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Which clients may publish and consume.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub enum Access {
    #[default]
    Members,
    Open,
}

/// The TLS settings for client connections.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ClientTls {
    /// Optional: brokers offer TLS, and lookup returns host names that match their certificates.
    /// Required: brokers also reject clients without TLS, except those in the broker's own pod.
    pub mode: TlsMode,
    /// Additional DNS names or IP addresses for the hubs' certificate, such as a load balancer's.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    #[schemars(inner(length(max = 253), pattern(syntax::HOST.pattern())))]
    pub extra_hosts: Vec<String>,
}

/// Whether brokers offer or require TLS.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub enum TlsMode {
    #[default]
    Disabled,
    Optional,
    Required,
}

/// The settings of NSQ's AUTH command.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [
    Rule::new("!has(self.servers) || has(self.caBundle) || !self.servers.exists(url, url.startsWith('https:'))")
        .message("an https server needs caBundle")
]))]
#[serde(default, rename_all = "camelCase")]
pub struct ClientAuth {
    /// The URLs of NSQ auth servers, such as `http://auth.shop:8080/auth`. If set, every publish
    /// and subscription requires a secret. The host names must resolve in all member namespaces.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16))]
    #[schemars(inner(length(max = 2048), pattern(syntax::URL.pattern())))]
    pub servers: Vec<String>,
    /// The HTTP method of requests to the auth servers.
    pub method: AuthMethod,
    /// The PEM CA certificates that verify https auth servers.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 262144), pattern(syntax::PEM.pattern()))]
    pub ca_bundle: Option<String>,
}

/// The HTTP method of requests to an auth server.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub enum AuthMethod {
    #[default]
    Get,
    Post,
}
