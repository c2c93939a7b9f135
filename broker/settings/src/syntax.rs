//! The syntax of each kind of text value: the pattern in the CRDs, and the error that replaces it.

mod spellings;

use std::sync::OnceLock;

use regex::Regex;
use serde_json::Value;

use self::spellings::{
    list_duration_spellings, list_name_spellings, list_pointer_spellings, list_size_spellings,
    list_start_spellings,
};

/// A longer value, such as a certificate, is not repeated in an error.
const MAX_QUOTED_BYTES: usize = 300;

/// A duration of a Topic or Channel.
pub static PERIOD: Syntax = Syntax::new(
    "^([1-9][0-9]{0,6}(ms|s|m|h|d)){1,4}$",
    "a duration such as 500ms, 1h30m or 7d",
    list_duration_spellings,
);
/// A duration that a CEL rule can evaluate.
pub static SINGLE_UNIT_DURATION: Syntax = Syntax::new(
    "^[1-9][0-9]{0,7}[smhd]$",
    "a duration with one unit, such as 30s, 15m, 12h or 7d",
    list_duration_spellings,
);
/// A duration that is also valid as a flag of nsqd.
pub static SHORT_DURATION: Syntax = Syntax::new(
    "^[1-9][0-9]{0,4}(ms|s|m)$",
    "a duration with one unit, such as 500ms, 30s or 2m",
    list_duration_spellings,
);
/// A positive number of bytes.
pub static SIZE: Syntax = Syntax::new(
    r"^([1-9][0-9]{0,17}|[1-9][0-9]{0,5}(\.[0-9]{1,3})?(k|[MGT]|[KMGT]i))$",
    "a size such as 1000000, 512Mi or 10G",
    list_size_spellings,
);
/// A Kubernetes resource quantity.
pub static QUANTITY: Syntax = Syntax::new(
    r"^[0-9]{1,15}(\.[0-9]{1,9})?(m|k|[MGT]|[KMGT]i)?$",
    "a quantity such as 250m, 64Mi or 2",
    list_size_spellings,
);
/// A JSON pointer (RFC 6901) other than the root.
pub static POINTER: Syntax =
    Syntax::new("^/([^~]|~[01])*$", "a JSON pointer such as /customer/id", list_pointer_spellings);
/// A channel's `startFrom`.
pub static START_POSITION: Syntax = Syntax::new(
    r"^(Beginning|\d{4}-\d\d-\d\dT[\d:.]+(Z|[+-]\d\d:\d\d))$",
    "Beginning, or a time such as 2030-01-31T09:00:00Z",
    list_start_spellings,
);
/// NSQ's topic and channel names, except ephemeral ones, which cannot be declared.
pub static NSQ_NAME: Syntax = Syntax::new(
    "^[.a-zA-Z0-9_-]+$",
    "the name of a durable topic or channel, which has only letters, digits, '.', '_' and '-'",
    |_| Vec::new(),
);
/// The name of a namespace.
pub static NAMESPACE: Syntax = Syntax::new(
    "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$",
    "the name of a namespace, which has only a-z, 0-9 and inner '-'",
    list_name_spellings,
);
/// The `metadata.name` of a Topic or a ServiceAccount.
pub static RESOURCE_NAME: Syntax = Syntax::new(
    "^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$",
    "a metadata.name, which has only a-z, 0-9 and inner '-' or '.'",
    list_name_spellings,
);
/// The `metadata.name` of an NsqCluster.
pub static CLUSTER_NAME: Syntax = Syntax::new(
    "^[a-z]([-a-z0-9]*[a-z0-9])?$",
    "the name of an NsqCluster, which starts with a letter and has only a-z, 0-9 and inner '-'",
    list_name_spellings,
);
/// A DNS name or an IPv4 address.
pub static HOST: Syntax = Syntax::new(
    concat!(
        r"^([a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?\.)*[a-z]([-a-z0-9]{0,61}[a-z0-9])?$|",
        r"^((25[0-5]|(2[0-4]|1[0-9]|[1-9])?[0-9])\.){3}(25[0-5]|(2[0-4]|1[0-9]|[1-9])?[0-9])$"
    ),
    "a lowercase DNS name or an IPv4 address, without a port or a wildcard",
    list_name_spellings,
);
/// The URL is copied into pod arguments, so it must contain neither a password nor a `$(VARIABLE)`.
pub static URL: Syntax = Syntax::new(
    r"^https?://[-a-zA-Z0-9.]+(:[0-9]{1,5})?(/[-a-zA-Z0-9._~/?&=%]*)?$",
    "an http or https URL without credentials, such as http://auth.shop:8080/auth",
    |text| vec![format!("http://{text}")],
);
/// Text that contains a PEM certificate.
pub static PEM: Syntax = Syntax::new(
    r"-----BEGIN CERTIFICATE-----\s[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----",
    "PEM text with a -----BEGIN CERTIFICATE----- block, without further base64 encoding",
    |_| Vec::new(),
);

static ALL_SYNTAXES: [&Syntax; 14] = [
    &PERIOD,
    &SINGLE_UNIT_DURATION,
    &SHORT_DURATION,
    &SIZE,
    &QUANTITY,
    &POINTER,
    &START_POSITION,
    &NSQ_NAME,
    &NAMESPACE,
    &RESOURCE_NAME,
    &CLUSTER_NAME,
    &HOST,
    &URL,
    &PEM,
];

/// The syntax of one kind of text value.
pub struct Syntax {
    pattern: &'static str,
    regex: OnceLock<Regex>,
    /// Completes the sentence "the value is not".
    description: &'static str,
    /// Returns the spellings that an invalid value may stand for, the most likely first.
    list_spellings: fn(&str) -> Vec<String>,
}

impl Syntax {
    const fn new(
        pattern: &'static str,
        description: &'static str,
        list_spellings: fn(&str) -> Vec<String>,
    ) -> Self {
        Self { pattern, regex: OnceLock::new(), description, list_spellings }
    }

    /// Returns the syntax whose regular expression is `pattern`.
    pub fn find_by_pattern(pattern: &str) -> Option<&'static Self> {
        ALL_SYNTAXES.into_iter().find(|syntax| syntax.pattern == pattern)
    }

    /// The regular expression for a CRD's schema.
    pub fn pattern(&self) -> &'static str {
        self.pattern
    }

    /// Whether `text` is valid.
    pub fn matches(&self, text: &str) -> bool {
        let compile = || Regex::new(self.pattern).expect("the patterns are valid");
        self.regex.get_or_init(compile).is_match(text)
    }

    /// Describes the invalid `value`, with the valid spelling if there is a likely one.
    pub fn format_error(&self, value: impl Into<Value>) -> String {
        let (value, description) = (value.into(), self.description);
        let quoted = value.to_string();
        if quoted.len() > MAX_QUOTED_BYTES {
            return format!("the value is not {description}");
        }
        let text = value.as_str().unwrap_or(&quoted);
        let mut spellings = (self.list_spellings)(text.trim()).into_iter();
        match spellings.find(|spelling| spelling != text && self.matches(spelling)) {
            Some(spelling) => format!("{quoted} is not {description}; did you mean {spelling}?"),
            None => format!("{quoted} is not {description}"),
        }
    }
}

#[cfg(test)]
mod tests;
