//! The JSON bodies of the IDENTIFY command and its response.

use serde::{Deserialize, Serialize};

/// The body of IDENTIFY. Clients send `null` for unset fields. Durations are in milliseconds.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Identify {
    pub client_id: Option<String>,
    pub hostname: Option<String>,
    pub user_agent: Option<String>,
    pub feature_negotiation: Option<bool>,
    pub heartbeat_interval: Option<i64>,
    pub msg_timeout: Option<i64>,
    pub output_buffer_size: Option<i64>,
    pub output_buffer_timeout: Option<i64>,
    pub sample_rate: Option<i64>,
    pub tls_v1: Option<bool>,
    pub snappy: Option<bool>,
    pub deflate: Option<bool>,
    pub deflate_level: Option<i64>,
    pub topology_region: Option<String>,
    pub topology_zone: Option<String>,
}

/// The response to an IDENTIFY with `feature_negotiation`. Some clients require every field.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct IdentifyResponse {
    pub max_rdy_count: u32,
    pub version: String,
    pub max_msg_timeout: u64,
    pub msg_timeout: u64,
    pub tls_v1: bool,
    pub deflate: bool,
    pub deflate_level: u32,
    pub max_deflate_level: u32,
    pub snappy: bool,
    pub sample_rate: u8,
    pub auth_required: bool,
    pub output_buffer_size: u64,
    pub output_buffer_timeout: u64,
    #[serde(default)]
    pub topology_region: String,
    #[serde(default)]
    pub topology_zone: String,
}
