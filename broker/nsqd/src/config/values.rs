//! The value types of flags, and their parsers.

use std::fmt;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;

use axum::http::uri::Authority;
use bytesize::ByteSize;
use clap::ValueEnum;
use nsq_protocol::name;
use nsq_settings::Acks;
use serde::{Serialize, Serializer};

/// The upper bound of the size flags. A message must fit in a peer frame and in a segment's
/// offsets.
pub const MAX_SIZE_BYTES: u64 = 512 << 20;

/// NSQ's log levels. The discriminants are the numbers that `/config` returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum LogLevel {
    Debug = 1,
    Info,
    Warn,
    Error,
    Fatal,
}

/// A listen address for clients.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    Tcp(SocketAddr),
    Unix(PathBuf),
    Off,
}

impl Address {
    /// The socket address, if this is a TCP address.
    pub fn tcp(&self) -> Option<SocketAddr> {
        if let Self::Tcp(address) = self { Some(*address) } else { None }
    }

    /// The TCP port, or 0 if this is not a TCP address.
    pub fn port(&self) -> u16 {
        self.tcp().map_or(0, |address| address.port())
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(f),
            Self::Unix(path) => path.display().fmt(f),
            Self::Off => Ok(()),
        }
    }
}

impl Serialize for Address {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// Resolves `HOST:PORT`. As in Go, an empty host means all interfaces, and an empty port means any
/// free port.
pub fn parse_socket_address(text: &str) -> Result<SocketAddr, String> {
    let text = if text.starts_with(':') { format!("0.0.0.0{text}") } else { text.to_owned() };
    let text = if text.ends_with(':') { text + "0" } else { text };
    let addresses = text.to_socket_addrs().map_err(|error| error.to_string())?;
    addresses
        .min_by_key(SocketAddr::is_ipv6)
        .ok_or_else(|| "the host name resolves to no address".to_owned())
}

/// Parses a TCP address or the path of a unix socket.
pub fn parse_address(text: &str) -> Result<Address, String> {
    if text.is_empty() || text.parse::<u16>().is_ok() || text.parse::<IpAddr>().is_ok() {
        Err("it must be HOST:PORT, or the path of a unix socket".to_owned())
    } else if text.contains(':') && !text.contains('/') {
        parse_socket_address(text).map(Address::Tcp)
    } else if text.contains("://") {
        Err("it must be HOST:PORT, without a scheme".to_owned())
    } else {
        Ok(Address::Unix(text.into()))
    }
}

/// Parses `--max-memory`.
pub fn parse_memory_size(text: &str) -> Result<u64, String> {
    let bytes = parse_size::<{ u64::MAX }>(text)?;
    if bytes < 16 << 20 { Err("it must be at least 16MiB".to_owned()) } else { Ok(bytes) }
}

/// Parses an address, or the empty string as [`Address::Off`].
pub fn parse_optional_address(text: &str) -> Result<Address, String> {
    if text.is_empty() { Ok(Address::Off) } else { parse_address(text) }
}

/// Validates a remote `HOST:PORT`. The host may not exist yet, so it is resolved at each use.
pub fn parse_remote_address(text: &str) -> Result<String, String> {
    let text = if text.starts_with(':') { format!("localhost{text}") } else { text.to_owned() };
    let has_port = text.parse::<Authority>().is_ok_and(|parsed| parsed.port_u16().is_some());
    if has_port && !text.contains('@') { Ok(text) } else { Err("it must be HOST:PORT".to_owned()) }
}

/// Parses a byte size from 1 to `MAX`.
pub fn parse_size<const MAX: u64>(text: &str) -> Result<u64, String> {
    match text.parse::<ByteSize>()?.as_u64() {
        0 => Err("it must be above 0".to_owned()),
        bytes if bytes > MAX => Err(format!("it must be at most {MAX} bytes")),
        bytes => Ok(bytes),
    }
}

/// Parses a segment size. It is capped instead of rejected, since clients cannot observe it.
pub fn parse_segment_size(text: &str) -> Result<u64, String> {
    Ok(parse_size::<{ u64::MAX }>(text)?.min(MAX_SIZE_BYTES))
}

/// Parses a percentile, given as a fraction.
pub fn parse_percentile(text: &str) -> Result<f64, String> {
    (text.trim().parse().ok())
        .filter(|fraction| *fraction > 0.0 && *fraction <= 1.0)
        .ok_or_else(|| "it must be above 0 and at most 1, such as 0.99".to_owned())
}

/// Whether `character` ends a name or a line in the statsd protocol.
pub fn is_statsd_delimiter(character: char) -> bool {
    matches!(character, ':' | '|') || character.is_whitespace() || character.is_control()
}

/// Validates `--statsd-prefix`.
pub fn parse_statsd_prefix(text: &str) -> Result<String, String> {
    if text.contains(is_statsd_delimiter) {
        return Err("a statsd name must not contain whitespace, ':' or '|'".to_owned());
    }
    Ok(text.to_owned())
}

/// Parses `TOPIC=ACKS`.
pub fn parse_topic_acks(text: &str) -> Result<(String, Acks), String> {
    let (topic, acks) = text
        .split_once('=')
        .filter(|(topic, _)| name::is_valid(topic))
        .ok_or("it must start with a topic's name and =")?;
    let acks = acks.parse::<Acks>().map_err(|error| error.to_string())?;
    Ok((topic.to_owned(), acks))
}
