use std::collections::HashSet;

use regex::bytes::{Regex, RegexBuilder};
use serde::{Deserialize, Serialize};

use crate::{InvalidSetting, Pointer};

/// The maximum size of a compiled regular expression, and of its DFA cache.
const MAX_REGEX_BYTES: usize = 1 << 20;

/// Parsing happens before the size limit applies, and allocates kilobytes per character class.
const MAX_PATTERN_CHARS: usize = 1000;
const MAX_ONE_OF_COUNT: usize = 1000;
const ONE_OPERATOR_MESSAGE: &str = "set exactly one of equals, oneOf and matches";

/// A condition on one value in a message. Values are compared as text, so "42" equals 42.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "schemars", schemars(extend("x-kubernetes-validations" = [{
    "rule": "[has(self.equals), has(self.oneOf), has(self.matches)].exists_one(set, set)",
    "message": ONE_OPERATOR_MESSAGE,
}, {
    "rule": "!has(self.matches) || ''.find(self.matches) == ''",
    "message": "matches must be a regular expression",
}])))]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    /// A JSON pointer to the value, such as /customer/country. If unset, the condition applies to
    /// the entire message body.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<Pointer>,
    /// Matches if the value equals this string.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub equals: Option<String>,
    /// Matches if the value equals one of these strings.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schemars", schemars(length(min = 1, max = MAX_ONE_OF_COUNT)))]
    pub one_of: Option<Vec<String>>,
    /// Matches if this regular expression (RE2 syntax) matches any part of the value.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schemars", schemars(length(max = MAX_PATTERN_CHARS)))]
    pub matches: Option<String>,
}

impl Condition {
    /// Checks the length limits. `index` is the condition's index in `filter`, for the error.
    pub(crate) fn validate(&self, index: usize) -> Result<(), InvalidSetting> {
        self.key.iter().try_for_each(|key| key.validate(&format!("filter[{index}].key")))?;
        let value_count = self.one_of.as_ref().map_or(0, Vec::len);
        InvalidSetting::require_at_most(
            MAX_ONE_OF_COUNT,
            value_count,
            &format!("filter[{index}].oneOf"),
            "values",
        )
    }

    fn compile(&self, index: usize) -> Result<CompiledCondition, InvalidSetting> {
        let matcher = match (&self.equals, &self.one_of, &self.matches) {
            (Some(value), None, None) => Matcher::OneOf([value.clone().into()].into()),
            (None, Some(values), None) if !values.is_empty() => {
                Matcher::OneOf(values.iter().cloned().map(Vec::from).collect())
            }
            (None, None, Some(pattern)) => {
                Matcher::Regex(compile_regex(pattern, &format!("filter[{index}].matches"))?)
            }
            _ => {
                return Err(InvalidSetting::new(&format!("filter[{index}]"), ONE_OPERATOR_MESSAGE));
            }
        };
        Ok(CompiledCondition { key: self.key.clone(), matcher })
    }
}

/// A list of compiled conditions, all of which a message must match.
#[derive(Clone, Debug)]
pub struct Filter(Vec<CompiledCondition>);

impl Filter {
    /// Compiles `conditions`. Fails on the first invalid one.
    pub fn new(conditions: &[Condition]) -> Result<Self, InvalidSetting> {
        let compiled =
            conditions.iter().enumerate().map(|(index, condition)| condition.compile(index));
        compiled.collect::<Result<_, _>>().map(Self)
    }

    /// Whether `body` matches every condition. It does not match if it lacks a condition's key.
    pub fn matches(&self, body: &[u8]) -> bool {
        self.0.iter().all(|CompiledCondition { key, matcher }| match key {
            Some(key) => key.find(body).is_some_and(|value| matcher.matches(value.as_bytes())),
            None => matcher.matches(body),
        })
    }
}

#[derive(Clone, Debug)]
struct CompiledCondition {
    key: Option<Pointer>,
    matcher: Matcher,
}

#[derive(Clone, Debug)]
enum Matcher {
    OneOf(HashSet<Vec<u8>>),
    Regex(Regex),
}

impl Matcher {
    fn matches(&self, value: &[u8]) -> bool {
        match self {
            Self::OneOf(values) => values.contains(value),
            Self::Regex(regex) => regex.is_match(value),
        }
    }
}

fn compile_regex(pattern: &str, field: &str) -> Result<Regex, InvalidSetting> {
    InvalidSetting::require_at_most(
        MAX_PATTERN_CHARS,
        pattern.chars().count(),
        field,
        "characters",
    )?;
    RegexBuilder::new(pattern)
        .size_limit(MAX_REGEX_BYTES)
        .dfa_size_limit(MAX_REGEX_BYTES)
        .build()
        .map_err(|error| InvalidSetting::new(field, error))
}
