//! Parses IDENTIFY, and negotiates a connection's options.

use std::ops::RangeInclusive;
use std::time::Duration;

use nsq_protocol::{Compression, Error, ErrorCode, Identify, IdentifyResponse, NSQ_VERSION};
use serde_json::Map;

use crate::{Broker, Options};

const SECOND_MS: u64 = 1000;
const DEFAULT_DEFLATE_LEVEL: u32 = 6;

/// Far larger than any client's IDENTIFY, and small enough to parse into a JSON tree.
const MAX_BODY_BYTES: usize = 64 << 10;

/// Parses the body of IDENTIFY. As in Go, keys are case-insensitive.
pub fn parse_identify(body: &[u8]) -> Result<Identify, Error> {
    if body.len() > MAX_BODY_BYTES {
        return Err(ErrorCode::BadBody.with_cause(format!(
            "IDENTIFY body of {} bytes exceeds the maximum of {MAX_BODY_BYTES}",
            body.len()
        )));
    }
    let parse = || {
        let fields = serde_json::from_slice::<Option<Map<_, _>>>(body)?.into_iter().flatten();
        serde_json::from_value(fields.map(|(key, value)| (key.to_lowercase(), value)).collect())
    };
    parse().map_err(|error| {
        ErrorCode::BadBody.with_cause("IDENTIFY is not valid JSON:").with_sensitive_detail(error)
    })
}

/// The layers to add to a connection's stream.
#[derive(Clone, Copy, Debug)]
pub struct Upgrade {
    pub tls: bool,
    pub compression: Option<Compression>,
}

impl Upgrade {
    /// Returns the layers that `response` enables, if any.
    pub fn from_response(response: &IdentifyResponse) -> Option<Self> {
        let deflate =
            response.deflate.then_some(Compression::Deflate { level: response.deflate_level });
        let compression = deflate.or(response.snappy.then_some(Compression::Snappy));
        (response.tls_v1 || compression.is_some())
            .then_some(Self { tls: response.tls_v1, compression })
    }
}

/// A connection's negotiated options.
///
/// Output is flushed as soon as nothing more is ready. The output buffer options are validated and
/// echoed, as in NSQ, but never delay a write.
#[derive(Clone, Copy, Debug)]
pub struct ClientOptions {
    heartbeat_interval: Option<Duration>,
    msg_timeout: Duration,
    sample_rate: Option<u8>,
    output_buffer_size: u64,
    output_buffer_timeout_ms: u64,
}

impl ClientOptions {
    /// Returns the defaults, which apply until IDENTIFY.
    pub fn new(options: &Options) -> Self {
        Self {
            heartbeat_interval: Some(Duration::from_secs(30)),
            msg_timeout: options.msg_timeout,
            sample_rate: None,
            output_buffer_size: 16 << 10,
            output_buffer_timeout_ms: to_millis(options.negotiation.output_buffer_timeout),
        }
    }

    /// The heartbeat interval, or `None` if heartbeats are disabled.
    pub fn heartbeat_interval(&self) -> Option<Duration> {
        self.heartbeat_interval
    }

    /// How long a message may stay in flight.
    pub fn msg_timeout(&self) -> Duration {
        self.msg_timeout
    }

    /// The percentage of messages to deliver, or `None` for all.
    pub fn sample_rate(&self) -> Option<u8> {
        self.sample_rate
    }

    /// Validates and applies `request`. As in NSQ, 0 keeps an option's value and -1 disables it.
    pub fn negotiate(&mut self, request: &Identify, options: &Options) -> Result<(), Error> {
        if request.heartbeat_interval == Some(-1) {
            self.heartbeat_interval = None;
        } else if let Some(ms) = validate_range(
            "heartbeat_interval",
            request.heartbeat_interval,
            SECOND_MS..=to_millis(options.negotiation.max_heartbeat_interval),
        )? {
            self.heartbeat_interval = Some(Duration::from_millis(ms));
        }
        let timeout_range = to_millis(options.negotiation.min_output_buffer_timeout)
            ..=to_millis(options.negotiation.max_output_buffer_timeout);
        if request.output_buffer_timeout == Some(-1) {
            self.output_buffer_timeout_ms = 0;
        } else if let Some(ms) =
            validate_range("output_buffer_timeout", request.output_buffer_timeout, timeout_range)?
        {
            self.output_buffer_timeout_ms = ms;
        }
        if request.output_buffer_size == Some(-1) {
            (self.output_buffer_size, self.output_buffer_timeout_ms) = (1, 0);
        } else if let Some(size) = validate_range(
            "output_buffer_size",
            request.output_buffer_size,
            64..=options.negotiation.max_output_buffer_size,
        )? {
            self.output_buffer_size = size;
        }
        self.sample_rate =
            validate_range("sample_rate", request.sample_rate, 0..=99)?.map(|rate| rate as u8);
        if let Some(ms) = validate_range(
            "msg_timeout",
            request.msg_timeout,
            SECOND_MS..=to_millis(options.max_msg_timeout),
        )? {
            self.msg_timeout = Duration::from_millis(ms);
        }
        Ok(())
    }

    /// Builds the response to `request`, with the features that both sides support.
    pub fn create_response(
        &self,
        request: &Identify,
        broker: &Broker,
    ) -> Result<IdentifyResponse, Error> {
        let options = broker.options();
        let snappy = options.negotiation.snappy && request.snappy == Some(true);
        let deflate = options.negotiation.deflate && request.deflate == Some(true);
        let level = request.deflate_level.filter(|level| deflate && *level > 0);
        let level =
            level.map_or(DEFAULT_DEFLATE_LEVEL, |level| level.try_into().unwrap_or(u32::MAX));
        if snappy && deflate {
            return Err(
                ErrorCode::IdentifyFailed.with_cause("snappy and deflate cannot both be enabled")
            );
        }
        Ok(IdentifyResponse {
            max_rdy_count: options.max_rdy_count,
            version: NSQ_VERSION.to_owned(),
            max_msg_timeout: to_millis(options.max_msg_timeout),
            msg_timeout: to_millis(self.msg_timeout),
            tls_v1: broker.access().tls_acceptor().is_some() && request.tls_v1 == Some(true),
            snappy,
            deflate,
            deflate_level: level.min(options.negotiation.max_deflate_level),
            max_deflate_level: options.negotiation.max_deflate_level,
            auth_required: broker.access().auth_client().is_some(),
            sample_rate: self.sample_rate.unwrap_or(0),
            output_buffer_size: self.output_buffer_size,
            output_buffer_timeout: self.output_buffer_timeout_ms,
            topology_region: options.integration.topology_region.clone(),
            topology_zone: options.integration.topology_zone.clone(),
        })
    }
}

fn to_millis(duration: Duration) -> u64 {
    duration.as_millis() as u64
}

/// Checks that `requested` is in `range`. Returns `None` if it is absent or 0.
fn validate_range(
    field: &str,
    requested: Option<i64>,
    range: RangeInclusive<u64>,
) -> Result<Option<u64>, Error> {
    let Some(value) = requested.filter(|value| *value != 0) else { return Ok(None) };
    // Clients match on this text, which is Go nsqd's.
    let create_error = || {
        ErrorCode::BadBody
            .with_cause(format!("IDENTIFY {} ({value}) is invalid", field.replace('_', " ")))
    };
    u64::try_from(value)
        .ok()
        .filter(|value| range.contains(value))
        .map(Some)
        .ok_or_else(create_error)
}
