//! Selects messages, and pages through the `/messages` API.

use std::collections::VecDeque;

use anyhow::Context;
use nsq_client::{ApiError, build_target};
use nsq_peer::BrowsedMessage;
use serde::Deserialize;

use crate::broker_set::BrokerSet;
use crate::output::{Progress, format_count};
use crate::values;

const MAX_PAGE_SIZE: usize = 1000;

/// Counting reads every message, so a confirmation prompt counts no further than this.
const MAX_COUNTED_MESSAGES: usize = 100_000;

/// The arguments that select messages.
#[derive(clap::Args)]
pub struct MessageSelection {
    #[arg(value_parser = values::parse_name)]
    topic: String,
    /// Only messages that this channel has not finished
    #[arg(value_parser = values::parse_name)]
    channel: Option<String>,
    /// Only the message with this id, or the dead letter that had it
    #[arg(long)]
    id: Option<String>,
    /// Published at or after a time such as 2030-01-31T09:00:00Z, or 15m for that long ago
    #[arg(long, value_name = "TIME", value_parser = values::parse_time)]
    from: Option<String>,
    /// Published at or before this time
    #[arg(long, value_name = "TIME", value_parser = values::parse_time)]
    to: Option<String>,
    /// Match the value at this JSON pointer instead of the whole body
    #[arg(long, value_name = "POINTER")]
    key: Option<String>,
    /// The body or value must be this
    #[arg(long, value_name = "TEXT")]
    equals: Option<String>,
    /// The body or value must match this regular expression
    #[arg(long, value_name = "PATTERN")]
    matches: Option<String>,
    /// Only messages in this state
    #[arg(long, value_parser = ["waiting", "in_flight", "deferred", "dead_letter", "retained"])]
    state: Option<String>,
    /// Only the dead letters that a redrive of this channel returns
    #[arg(long, value_name = "TOPIC/CHANNEL")]
    origin: Option<String>,
}

impl MessageSelection {
    /// Returns the query parameters of the `/messages` API.
    pub fn to_params(&self) -> Vec<(&str, &str)> {
        let optional = [("channel", &self.channel), ("key", &self.key)]
            .into_iter()
            .chain(self.list_conditions());
        let present = optional.filter_map(|(name, value)| Some((name, value.as_deref()?)));
        [("topic", self.topic.as_str())].into_iter().chain(present).collect()
    }

    /// Whether it selects less than the entire topic or channel.
    pub fn has_condition(&self) -> bool {
        self.list_conditions().iter().any(|(_, value)| value.is_some())
    }

    /// Whether it selects one message.
    pub fn has_id(&self) -> bool {
        self.id.is_some()
    }

    /// Returns `TOPIC` or `TOPIC/CHANNEL`.
    pub fn describe_queue(&self) -> String {
        let topic = &self.topic;
        self.channel.as_ref().map_or_else(|| topic.clone(), |channel| format!("{topic}/{channel}"))
    }

    fn list_conditions(&self) -> [(&'static str, &Option<String>); 7] {
        [
            ("id", &self.id),
            ("from", &self.from),
            ("to", &self.to),
            ("equals", &self.equals),
            ("matches", &self.matches),
            ("state", &self.state),
            ("origin", &self.origin),
        ]
    }
}

/// A search of stored messages across all servers.
pub struct MessageSearch<'a> {
    brokers: &'a BrokerSet,
    params: Vec<(&'a str, &'a str)>,
    servers: VecDeque<String>,
    cursor: Option<String>,
    limit: usize,
    found_count: usize,
    progress: Progress,
}

#[derive(Deserialize)]
struct Page {
    messages: Vec<BrowsedMessage>,
    next: Option<String>,
}

impl<'a> MessageSearch<'a> {
    /// Creates a search for up to `limit` messages that match the query `params`.
    pub fn new(brokers: &'a BrokerSet, params: Vec<(&'a str, &'a str)>, limit: usize) -> Self {
        let (servers, progress) = (brokers.message_api_addresses().into(), Progress::new());
        Self { brokers, params, servers, cursor: None, limit, found_count: 0, progress }
    }

    /// Erases the progress line, so that results can be printed.
    pub fn hide_progress(&mut self) {
        self.progress.hide();
    }

    /// Fetches the next page, or returns `None` when the search is complete.
    pub async fn fetch_page(&mut self) -> anyhow::Result<Option<Vec<BrowsedMessage>>> {
        let Some(server) = self.servers.front().filter(|_| self.found_count < self.limit) else {
            return Ok(None);
        };
        self.progress.show(format_args!("searching; {} found", self.found_count));
        let limit = (self.limit - self.found_count).min(MAX_PAGE_SIZE).to_string();
        let mut params = [&self.params[..], &[("limit", &limit)]].concat();
        params.extend(self.cursor.as_deref().map(|cursor| ("cursor", cursor)));
        let page: Page = explain_missing_endpoint(
            self.brokers.http().get(server, &build_target("/messages", &params)).await,
        )?;
        self.found_count += page.messages.len();
        self.cursor = page.next;
        if self.cursor.is_none() {
            self.servers.pop_front();
        }
        Ok(Some(page.messages))
    }
}

/// Counts the messages that match the query `params`, for a confirmation prompt.
pub async fn count_messages(
    brokers: &BrokerSet,
    params: Vec<(&str, &str)>,
) -> anyhow::Result<String> {
    let mut search = MessageSearch::new(brokers, params, MAX_COUNTED_MESSAGES);
    while search.fetch_page().await?.is_some() {}
    let suffix = if search.found_count < MAX_COUNTED_MESSAGES { "" } else { " or more" };
    Ok(format_count(search.found_count as u64, "message") + suffix)
}

/// Adds an explanation to the error of a server that lacks a kube-nsq endpoint, such as Go nsqd.
pub fn explain_missing_endpoint<T>(response: anyhow::Result<T>) -> anyhow::Result<T> {
    add_context_if_not_found(response, "this endpoint exists only in kube-nsq")
}

/// Adds `context` to the error of a server that does not serve the request's path.
pub fn add_context_if_not_found<T>(
    response: anyhow::Result<T>,
    context: &'static str,
) -> anyhow::Result<T> {
    let api_error = response.as_ref().err().and_then(|error| error.downcast_ref::<ApiError>());
    match api_error.is_some_and(|api_error| api_error.message == "NOT_FOUND") {
        true => response.context(context),
        false => response,
    }
}
