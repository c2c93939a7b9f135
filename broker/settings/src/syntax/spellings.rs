//! Converts other common notations to the spellings that the schemas accept. The results are only
//! suggested, and the caller discards the invalid ones.

use bytesize::ByteSize;

const MILLISECONDS_BY_UNIT: [(&str, u128); 5] =
    [("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1000), ("ms", 1)];

const BYTES_BY_UNIT: [(&str, u128); 8] = [
    ("Ti", 1 << 40),
    ("T", 1_000_000_000_000),
    ("Gi", 1 << 30),
    ("G", 1_000_000_000),
    ("Mi", 1 << 20),
    ("M", 1_000_000),
    ("Ki", 1 << 10),
    ("k", 1000),
];

/// Writes `amount` in each of `units` that divides it.
fn format_in_units(amount: u128, units: &[(&str, u128)]) -> impl Iterator<Item = String> {
    let divisors = units.iter().filter(move |(_, scale)| amount.is_multiple_of(*scale));
    divisors.map(move |(unit, scale)| format!("{}{unit}", amount / scale))
}

/// Handles `7days`, `1h 30m` and `1 WEEK`. A number without a unit is taken for seconds.
pub fn list_duration_spellings(text: &str) -> Vec<String> {
    let duration = humantime::parse_duration(&text.to_lowercase())
        .or_else(|_| humantime::parse_duration(&format!("{text}s")));
    duration.map_or_default(|duration| {
        format_in_units(duration.as_millis(), &MILLISECONDS_BY_UNIT).collect()
    })
}

/// Handles `1GB`, `1 GiB`, `0.5Gi` and `.5`. A single letter, as in `512m`, is a binary unit for
/// Docker and Java.
pub fn list_size_spellings(text: &str) -> Vec<String> {
    let number = text.trim_end_matches(char::is_alphabetic);
    let (unit, number) = (text[number.len()..].to_uppercase(), number.trim_end());
    let unit = match unit.strip_suffix('B').unwrap_or(&unit).replace('I', "i") {
        prefix if prefix.len() == 1 && unit.len() == 1 => format!("{prefix}i"),
        prefix if prefix == "K" => "k".to_owned(),
        prefix => prefix,
    };
    let respelled = number.parse::<f64>().map(|number| format!("{number}{unit}"));
    let size = respelled.iter().filter_map(|text| text.parse::<ByteSize>().ok());
    let converted = size.flat_map(|size| format_in_units(size.as_u64().into(), &BYTES_BY_UNIT));
    respelled.iter().cloned().chain(converted).collect()
}

/// Handles `customer.id`, `customer/id`, JSONPath and jq's paths.
pub fn list_pointer_spellings(text: &str) -> Vec<String> {
    let path = text.trim_start_matches(['$', '#', '{']).trim_end_matches('}');
    let separators: &[char] = if path.contains('/') { &['/'] } else { &['.', '[', ']'] };
    let tokens = path.split(separators).filter(|token| !token.is_empty());
    let format_token =
        |token: &str| format!("/{}", token.trim_matches(['"', '\'']).replace('~', "~0"));
    vec![tokens.map(format_token).collect()]
}

/// Handles `beginning`, a date, and a time with a space or without an offset.
pub fn list_start_spellings(text: &str) -> Vec<String> {
    if text.eq_ignore_ascii_case("Beginning") {
        return vec!["Beginning".to_owned()];
    }
    let times = ["", "Z", "T00:00:00Z"].map(|suffix| format!("{text}{suffix}"));
    let times = times.iter().filter_map(|time| time.parse::<jiff::Timestamp>().ok());
    times.map(|time| time.to_string()).collect()
}

/// Handles uppercase letters and underscores.
pub fn list_name_spellings(text: &str) -> Vec<String> {
    vec![text.to_lowercase().replace('_', "-")]
}
