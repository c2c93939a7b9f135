//! Parsers for timestamps, and for the values by which a channel sorts its messages.

/// Parses `Beginning`, an RFC 3339 time, Unix seconds, or a message's timestamp, into nanoseconds
/// since the Unix epoch.
pub fn parse_timestamp(text: &str) -> Result<u64, String> {
    /// As nanoseconds this is in 2001. As seconds it would overflow a timestamp.
    const MIN_TIMESTAMP_NANOS: u64 = 1_000_000_000_000_000_000;
    if text.eq_ignore_ascii_case("Beginning") {
        return Ok(0);
    }
    let timestamp = text.parse().ok().filter(|nanos| *nanos >= MIN_TIMESTAMP_NANOS);
    // Unix milliseconds overflow and are rejected. Read as seconds, they would match no message.
    timestamp.or_else(|| parse_sort_value(text)?.max(0).try_into().ok()).ok_or_else(|| {
        format!(
            "{text:?} is not Beginning, a time such as 2030-01-31T09:00:00Z, Unix seconds, or a message's timestamp"
        )
    })
}

/// Parses a number into billionths, or an RFC 3339 time into nanoseconds, so that Unix seconds and
/// times are comparable. Large integers do not lose precision.
pub fn parse_sort_value(text: &str) -> Option<i128> {
    const BILLION: i128 = 1_000_000_000;
    let parse_integer = || text.parse::<i128>().ok().map(|number| number.saturating_mul(BILLION));
    let parse_float = || {
        let number = text.parse::<f64>().ok().filter(|number| number.is_finite())?;
        Some(
            (number.trunc() as i128)
                .saturating_mul(BILLION)
                .saturating_add((number.fract() * 1e9).round() as i128),
        )
    };
    parse_integer()
        .or_else(parse_float)
        .or_else(|| text.parse::<jiff::Timestamp>().ok().map(|time| time.as_nanosecond()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timestamps_accept_only_seconds_and_nanoseconds() {
        for text in ["2019-06-11T14:07:31Z", "1560262051", "1560262051000000000"] {
            assert_eq!(parse_timestamp(text), Ok(1_560_262_051_000_000_000));
        }
        assert!(
            ["1560262051000", "1560262051000000"].iter().all(|text| parse_timestamp(text).is_err())
        );
    }

    #[test]
    fn numbers_and_times_sort_together() {
        let ascending = [
            "-2.5",
            "0",
            "1e3",
            "1560262051",
            "2019-06-11T16:07:31.5+02:00",
            "1560262052.25",
            "9007199254740992",
            "9007199254740993",
        ];
        assert!(ascending.map(|text| parse_sort_value(text).unwrap()).is_sorted_by(|a, b| a < b));
        assert_eq!(["", "NaN", "inf", "soon", "2019-06-11"].map(parse_sort_value), [None; 5]);
    }
}
