//! Parses the query parameters of the message API.

use nsq_catalog::AdminError;
use nsq_http::{ApiError, Params};
use nsq_peer::{BrowseQuery, EditAction, PageToken};
use nsq_protocol::{MessageId, name};
use nsq_settings::{Condition, Filter, Pointer, parse_timestamp};
use serde::de::DeserializeOwned;

const DEFAULT_PAGE_SIZE: usize = 100;
const MAX_PAGE_SIZE: usize = 1000;
const SELECTOR_PARAMS: [&str; 7] = ["id", "equals", "matches", "from", "to", "state", "origin"];
const OTHER_EDIT_PARAMS: [&str; 4] = ["topic", "channel", "key", "limit"];

/// Parses the parameters of `/messages`, except `cursor`.
pub(crate) fn parse_browse_query(params: Params) -> Result<BrowseQuery, ApiError> {
    Ok(BrowseQuery {
        topic: params.get_valid_topic("INVALID_ARG_TOPIC")?.into_owned(),
        channel: params.get("channel").map(String::from),
        id: parse_optional(params, "id", parse_message_id)?,
        from: parse_optional(params, "from", parse_timestamp)?.unwrap_or(0),
        to: parse_optional(params, "to", parse_timestamp)?.unwrap_or(u64::MAX),
        conditions: parse_conditions(params)?,
        state: parse_optional(params, "state", parse_variant)?,
        origin: parse_optional(params, "origin", parse_origin)?,
        order: parse_optional(params, "order", parse_variant)?,
        limit: parse_optional(params, "limit", parse_page_size)?.unwrap_or(DEFAULT_PAGE_SIZE),
        start: PageToken::default(),
    })
}

/// Parses the parameters of an edit. It has no default limit, so it must have a condition.
pub(crate) fn parse_edit_query(
    params: Params,
    action: EditAction,
) -> Result<BrowseQuery, ApiError> {
    let mut query = parse_browse_query(params)?;
    if action == EditAction::DeadLetter && query.channel.is_none() {
        return Err(ApiError::bad_request("MISSING_ARG_CHANNEL"));
    }
    // A misspelled parameter would widen the selection.
    let is_known =
        |name: &str| SELECTOR_PARAMS.contains(&name) || OTHER_EDIT_PARAMS.contains(&name);
    if let Some(name) = params.iter_names().find(|name| !is_known(name)) {
        return Err(AdminError::Invalid(format!("unknown parameter {name:?}")).into());
    }
    let is_set = |name: &&str| params.get(name).is_some_and(|value| !value.is_empty());
    if !SELECTOR_PARAMS.iter().any(is_set) {
        let names = SELECTOR_PARAMS.join(", ");
        return Err(AdminError::Invalid(format!("select the messages with any of {names}")).into());
    }
    if params.get("limit").is_none() {
        query.limit = usize::MAX;
    }
    Ok(query)
}

/// Parses the topic, the channel and the target timestamp of a rewind.
pub(crate) fn parse_rewind(params: Params) -> Result<(String, String, u64), ApiError> {
    let (topic, channel) = params.get_topic_and_channel()?;
    let to = parse_optional(params, "to", parse_timestamp)?;
    Ok((topic, channel, to.ok_or(ApiError::bad_request("MISSING_ARG_TO"))?))
}

/// Parses the parameter `name` with `parse`, if it is present. An error names the parameter.
pub(crate) fn parse_optional<T>(
    params: Params,
    name: &str,
    parse: impl FnOnce(&str) -> Result<T, String>,
) -> Result<Option<T>, AdminError> {
    params
        .get(name)
        .map(|text| parse(&text))
        .transpose()
        .map_err(|cause| AdminError::Invalid(format!("{name}: {cause}")))
}

/// Parses a message ID in the form that consumers receive.
pub(crate) fn parse_message_id(text: &str) -> Result<u64, String> {
    let id = text.as_bytes().try_into().ok().and_then(MessageId::from_hex);
    id.map(|id| id.0).ok_or_else(|| "expected 16 lowercase hex digits".to_owned())
}

fn parse_origin(text: &str) -> Result<(String, String), String> {
    let names = text.split_once('/');
    names
        .filter(|(topic, channel)| name::is_valid(topic) && name::is_valid(channel))
        .map(|(topic, channel)| (topic.to_owned(), channel.to_owned()))
        .ok_or_else(|| format!("expected TOPIC/CHANNEL, not {text:?}"))
}

fn parse_variant<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    serde_json::from_value(text.into()).map_err(|error| error.to_string())
}

fn parse_page_size(text: &str) -> Result<usize, String> {
    let size = text.parse().ok().filter(|size| (1..=MAX_PAGE_SIZE).contains(size));
    size.ok_or_else(|| format!("expected an integer from 1 to {MAX_PAGE_SIZE}"))
}

/// Parses `key`, `equals` and `matches` into up to two conditions.
fn parse_conditions(params: Params) -> Result<Vec<Condition>, AdminError> {
    let key = parse_optional(params, "key", |text| Pointer::try_from(text.to_owned()))?;
    let base = Condition { key, ..Condition::default() };
    let equals =
        params.get("equals").map(|value| Condition { equals: Some(value.into()), ..base.clone() });
    let matches = params
        .get("matches")
        .map(|pattern| Condition { matches: Some(pattern.into()), ..base.clone() });
    let conditions: Vec<_> = equals.into_iter().chain(matches).collect();
    if base.key.is_some() && conditions.is_empty() {
        return Err(AdminError::Invalid("key: this parameter needs equals or matches".to_owned()));
    }
    Filter::new(&conditions)
        .map_err(|error| AdminError::Invalid(format!("matches: {}", error.cause)))?;
    Ok(conditions)
}
