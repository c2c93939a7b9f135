//! Parsers for flag values in Go syntax.

use std::time::Duration;

/// Parses `1`, `t`, `true`, `0`, `f` or `false`, ignoring case.
pub fn parse_boolean(text: &str) -> Result<bool, String> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "t" | "true" => Ok(true),
        "0" | "f" | "false" => Ok(false),
        _ => Err("expected true or false".to_owned()),
    }
}

/// Parses a signed integer: decimal, or with the prefix `0x`, `0o` or `0b`. Underscores are ignored.
///
/// Unlike in Go, a leading 0 does not mean octal: `010` is 10.
pub fn parse_integer(text: &str) -> Result<i128, String> {
    let (sign, unsigned) = text.split_at(usize::from(text.starts_with(['+', '-'])));
    let literal = unsigned.replace('_', "").to_ascii_lowercase();
    let (radix, digits) = match literal.split_at_checked(2) {
        Some(("0x", digits)) => (16, digits),
        Some(("0o", digits)) => (8, digits),
        Some(("0b", digits)) => (2, digits),
        _ => (10, &*literal),
    };
    // The explicit sign makes a second one, as in `0x-1`, an invalid digit.
    let sign = if sign.is_empty() { "+" } else { sign };
    i128::from_str_radix(&format!("{sign}{digits}"), radix)
        .map_err(|error| format!("expected a base-{radix} integer: {error}"))
}

/// Parses a sum of terms with units, such as `1h30m` or `.5s`. As in Go, its nanoseconds must fit
/// in an `i64`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let nanos = parse_nanos(text.trim_prefix('+'))
        .ok_or("expected a duration such as 250ms, 1.5s or 1h30m")?;
    let nanos = i64::try_from(nanos).map_err(|_| "expected a duration below 292 years")?;
    Ok(Duration::from_nanos(nanos.unsigned_abs()))
}

fn parse_nanos(mut text: &str) -> Option<u128> {
    if text == "0" {
        return Some(0);
    }
    let is_numeric = |character: char| character.is_ascii_digit() || character == '.';
    let mut total = 0u128;
    loop {
        let (number, rest) = text.split_at(text.find(|character| !is_numeric(character))?);
        let unit;
        (unit, text) = rest.split_at(rest.find(is_numeric).unwrap_or(rest.len()));
        let unit_nanos = match unit {
            "ns" => 1,
            "us" | "\u{b5}s" | "\u{3bc}s" => 1_000,
            "ms" => 1_000_000,
            "s" => 1_000_000_000,
            "m" => 60_000_000_000,
            "h" => 3_600_000_000_000,
            _ => return None,
        };
        let (integer, fraction) = number.split_once('.').unwrap_or((number, ""));
        let digits: u128 = format!("{integer}{fraction}").parse().ok()?;
        let scale = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
        total = total.checked_add(digits.checked_mul(unit_nanos)? / scale)?;
        if text.is_empty() {
            return Some(total);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_follow_go_syntax_but_a_leading_zero_is_decimal() {
        for (text, expected) in [
            ("0", 0),
            ("+12", 12),
            ("-0x10", -16),
            ("1_000", 1000),
            ("0X1f", 31),
            ("0b11", 3),
            ("0o17", 15),
            ("010", 10),
            ("09", 9),
            ("18446744073709551615", u64::MAX.into()),
        ] {
            assert_eq!(parse_integer(text), Ok(expected), "{text}");
        }
        for text in ["", "-", "_", "0x", "0x-1", "--1", "0b2", "1.5", "1k"] {
            assert!(parse_integer(text).is_err(), "{text}");
        }
    }

    #[test]
    fn durations_follow_go_syntax() {
        for (text, micros) in [
            ("0", 0),
            ("+5µs", 5),
            (".5s", 500_000),
            ("1.s", 1_000_000),
            ("1.5m250ms", 90_250_000),
            ("1h0m0s", 3_600_000_000),
        ] {
            assert_eq!(parse_duration(text), Ok(Duration::from_micros(micros)), "{text}");
        }
        for text in ["", "60", "s", ".s", "-1s", "1d", "1 s", "1.2.3s", "1s5", "9999999h"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }
}
