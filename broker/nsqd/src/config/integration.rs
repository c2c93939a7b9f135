//! The flags for nsqlookupd and for outgoing requests.

use std::time::Duration;

use clap::Args;
use nsq_flags::parse_duration;
use serde::Serialize;

use super::values::parse_remote_address;

/// Options for working with nsqlookupd and auth servers.
#[derive(Clone, Debug, Args, Serialize)]
pub struct IntegrationOptions {
    /// An nsqlookupd to register with, and to query for a new topic's channels. It may be repeated
    #[arg(long = "lookupd-tcp-address", value_name = "HOST:PORT", value_parser = parse_remote_address)]
    pub nsqlookupd_tcp_addresses: Vec<String>,
    /// The address at which clients reach this broker [default: the host name]
    #[arg(long, value_name = "HOST")]
    pub broadcast_address: Option<String>,
    /// The TCP port to register, or 0 for the listen port
    #[arg(long, value_name = "PORT", default_value = "0")]
    pub broadcast_tcp_port: u16,
    /// The HTTP port to register, or 0 for the listen port
    #[arg(long, value_name = "PORT", default_value = "0")]
    pub broadcast_http_port: u16,
    /// The region to report to clients and nsqlookupd
    #[arg(long, value_name = "NAME", default_value = "", hide_default_value = true)]
    pub topology_region: String,
    /// The zone to report to clients and nsqlookupd
    #[arg(long, value_name = "NAME", default_value = "", hide_default_value = true)]
    pub topology_zone: String,
    /// The timeout for connecting to an auth server or nsqlookupd, or 0 for no limit
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "2s")]
    pub http_client_connect_timeout: Duration,
    /// The timeout for a complete request to an auth server or nsqlookupd, or 0 for no limit
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "5s")]
    pub http_client_request_timeout: Duration,
}
