//! The flags that limit IDENTIFY.

use std::time::Duration;

use clap::{Args, value_parser};
use nsq_flags::parse_duration;
use serde::Serialize;

use super::values::parse_size;

/// Limits on the options that a client negotiates with IDENTIFY.
#[derive(Clone, Debug, Args, Serialize)]
pub struct NegotiationOptions {
    /// The maximum heartbeat interval
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "1m")]
    pub max_heartbeat_interval: Duration,
    /// Allow snappy compression
    #[arg(long, default_value = "true")]
    pub snappy: bool,
    /// Allow deflate compression
    #[arg(long, default_value = "true")]
    pub deflate: bool,
    /// The maximum deflate level, from 1 to 9
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=9), default_value = "6")]
    pub max_deflate_level: u32,
    /// The output buffer timeout that IDENTIFY reports. It never delays a write
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "250ms")]
    pub output_buffer_timeout: Duration,
    /// The minimum output buffer timeout
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "25ms")]
    pub min_output_buffer_timeout: Duration,
    /// The maximum output buffer timeout
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "30s")]
    pub max_output_buffer_timeout: Duration,
    /// The maximum output buffer size
    #[arg(long, value_name = "SIZE", value_parser = parse_size::<{ u64::MAX }>, default_value = "64KiB")]
    pub max_output_buffer_size: u64,
}
