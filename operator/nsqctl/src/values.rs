//! Parsers for flag values. They accept what the flags of NSQ's Go utilities accept.

use std::time::Duration;

use jiff::Timestamp;

/// Parses a topic or channel name.
pub fn parse_name(text: &str) -> Result<String, &'static str> {
    let rule = "a name has 1 to 64 letters, digits, '.', '_' and '-', and may end in #ephemeral";
    nsq_protocol::name::is_valid(text).then(|| text.to_owned()).ok_or(rule)
}

/// Like [`parse_name`], but also accepts an empty value, which Go's utilities treat as unset.
pub fn parse_name_or_empty(text: &str) -> Result<String, &'static str> {
    if text.is_empty() { Ok(String::new()) } else { parse_name(text) }
}

/// Parses an integer flag for which a negative value means the same as 0.
pub fn parse_count<T: TryFrom<i128>>(text: &str) -> Result<T, String> {
    let count = nsq_flags::parse_integer(text)?.max(0);
    T::try_from(count).map_err(|_| format!("{count} is out of range"))
}

/// Parses an integer that is at least 1.
pub fn parse_positive_count(text: &str) -> Result<std::num::NonZeroUsize, String> {
    parse_count::<usize>(text)?.try_into().map_err(|_| "expected an integer above 0".to_owned())
}

/// Parses a gzip compression level.
pub fn parse_gzip_level(text: &str) -> Result<u32, String> {
    match parse_count(text)? {
        level @ 1..=9 => Ok(level),
        _ => Err("expected an integer from 1 to 9".to_owned()),
    }
}

/// Parses a duration that is longer than zero.
pub fn parse_positive_duration(text: &str) -> Result<Duration, String> {
    let duration = nsq_flags::parse_duration(text)?;
    if duration.is_zero() { Err("expected a duration above 0".to_owned()) } else { Ok(duration) }
}

/// Parses a timeout or interval. Zero or a negative value never elapses, and gives `Duration::MAX`.
pub fn parse_duration_or_infinite(text: &str) -> Result<Duration, String> {
    let duration = nsq_flags::parse_duration(text.trim_prefix('-'))?;
    Ok(if duration.is_zero() || text.starts_with('-') { Duration::MAX } else { duration })
}

/// Parses `Beginning`, a timestamp, or an age such as `15m`, into the form that the HTTP API takes.
pub fn parse_time(text: &str) -> Result<String, String> {
    if nsq_settings::parse_timestamp(text).is_ok() {
        return Ok(text.to_owned());
    }
    let age =
        nsq_flags::parse_duration(text).ok().and_then(|age| Timestamp::now().checked_sub(age).ok());
    age.map(|time| time.to_string()).ok_or_else(|| {
        "expected Beginning, a time such as 2030-01-31T09:00:00Z, or an age such as 15m".to_owned()
    })
}

/// Parses `HOST:PORT`. An empty host is the loopback address.
pub fn parse_tcp_address(text: &str) -> Result<String, &'static str> {
    let parts = text.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok());
    match parts.filter(|_| !text.contains(['/', '@'])) {
        Some(("", port)) => Ok(format!("127.0.0.1:{port}")),
        Some(_) => Ok(text.to_owned()),
        None => Err("expected HOST:PORT"),
    }
}

/// Parses the address of an HTTP API: a URL, with or without its scheme.
pub fn parse_http_address(text: &str) -> Result<String, &'static str> {
    if text.contains("://") {
        return parse_url(text).map(|_| text.to_owned());
    }
    parse_tcp_address(text).or_else(|error| {
        let url = format!("http://{text}");
        parse_url(&url).map(|_| url).or(Err(error))
    })
}

/// Parses an `http` or `https` URL.
pub fn parse_url(text: &str) -> Result<hyper::Uri, &'static str> {
    let has_valid_port = |url: &hyper::Uri| {
        let ends_with_host = |host| {
            url.authority()
                .is_some_and(|authority| authority.as_str().trim_suffix(':').ends_with(host))
        };
        url.port().is_some() || url.host().is_some_and(ends_with_host)
    };
    let url = text.parse::<hyper::Uri>().ok().filter(has_valid_port);
    url.filter(|url| matches!(url.scheme_str(), Some("http" | "https")))
        .ok_or("expected an http or https URL")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn negative_counts_are_zero_and_a_leading_zero_is_decimal() {
        for (text, expected) in [("0", 0), ("0x1f", 31), ("010", 10), ("-1", 0)] {
            assert_eq!(parse_count::<u32>(text), Ok(expected), "{text}");
        }
        for text in ["", "-", "1.5", "1k", "4294967296"] {
            assert!(parse_count::<u32>(text).is_err(), "{text}");
        }
    }

    #[test]
    fn zero_and_negative_durations_are_infinite() {
        assert_eq!(parse_duration_or_infinite("2s"), Ok(Duration::from_secs(2)));
        assert_eq!(parse_duration_or_infinite("0"), Ok(Duration::MAX));
        assert_eq!(parse_duration_or_infinite("-1s"), Ok(Duration::MAX));
    }

    #[test]
    fn http_addresses_may_omit_scheme_and_port() {
        assert_eq!(parse_http_address(":4161").unwrap(), "127.0.0.1:4161");
        assert_eq!(parse_http_address("nsqd").unwrap(), "http://nsqd");
        assert!(parse_http_address("nsqd:99999").is_err());
    }
}
