use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use nsq_catalog::AdminError;
use nsq_log::Position;
use nsq_memory::{MemoryBudget, MemoryPressure};
use nsq_peer::{
    BrowseQuery, BrowsedMessage, BrowsedOrigin, EditAction, EditCounts, Failure, MessageOrder,
    Page, RewindPreview,
};
use nsq_protocol::MessageId;
use nsq_queue::{EditError, PageToken, SearchMatch, SearchQuery, Topic};
use nsq_settings::Filter;
use tokio::sync::{Mutex, Semaphore};
use tokio::time::Instant;

use super::TopicRegistry;
use crate::worker::TopicHandle;

/// After this, a search returns a partial page with a token for the remainder.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(2);

/// Each search holds a page and its regular expressions, which may take megabytes.
const MAX_CONCURRENT_SEARCHES: usize = 2;

/// Searches the stored messages of a topic without consuming them, and edits those that it finds.
#[derive(Debug)]
pub struct MessageBrowser {
    permits: Semaphore,
    /// An edit reads an entire log, so it takes no permit from the searches.
    edit_lock: Mutex<()>,
    memory: Arc<MemoryBudget>,
}

impl MessageBrowser {
    /// Creates a browser that rejects searches while `memory` is under high pressure.
    pub fn new(memory: Arc<MemoryBudget>) -> Self {
        Self {
            permits: Semaphore::new(MAX_CONCURRENT_SEARCHES),
            edit_lock: Mutex::default(),
            memory,
        }
    }

    /// Returns one page of the messages that match `query`.
    pub async fn browse(
        &self,
        topics: &TopicRegistry,
        query: BrowseQuery,
    ) -> Result<Page, AdminError> {
        let _permit = self.permits.acquire().await;
        let ((segment, offset, index), order) = (query.start, query.order);
        let browse_segment = match order {
            Some(MessageOrder::Newest) => Topic::browse_backward,
            Some(MessageOrder::Oldest) | None => Topic::browse,
        };
        let (topic, search) = self.prepare_search(topics, query)?;
        let (mut matches, deadline) = (Vec::new(), Instant::now() + SEARCH_TIMEOUT);
        let mut next_token = Some(PageToken { block: Position { segment, offset }, index });
        while let Some(token) = next_token {
            next_token = topic
                .with_topic(|topic, now| browse_segment(topic, &search, token, &mut matches, now))
                .ok_or(AdminError::TopicNotFound)?
                .map_err(|error| AdminError::Unavailable(error.to_string()))?;
            if search.is_page_full(&matches) || Instant::now() >= deadline {
                break;
            }
            tokio::task::yield_now().await;
        }
        let to_tuple = |PageToken { block, index }| (block.segment, block.offset, index);
        let tokens = matches.iter().filter(|_| order.is_some()).map(|found| to_tuple(found.token));
        Ok(Page {
            tokens: tokens.collect(),
            messages: matches.into_iter().map(to_browsed_message).collect(),
            next: next_token.map(to_tuple),
        })
    }

    /// Counts what a rewind of `channel` of `topic` to the timestamp `to` would add.
    pub fn preview_rewind(
        topics: &TopicRegistry,
        topic: &str,
        channel: &str,
        to: u64,
    ) -> Result<RewindPreview, AdminError> {
        (topics.get(topic))
            .and_then(|topic| topic.with_topic(|topic, now| topic.preview_rewind(channel, to, now)))
            .ok_or(AdminError::TopicNotFound)?
            .map_err(|error| AdminError::Unavailable(error.to_string()))?
            .ok_or(AdminError::ChannelNotFound)
    }

    /// Applies `action` to the messages that match `query`, and waits until that is committed.
    pub async fn edit(
        &self,
        topics: &TopicRegistry,
        action: EditAction,
        query: BrowseQuery,
    ) -> Result<EditCounts, AdminError> {
        let _edit_guard = self.edit_lock.lock().await;
        let (topic, search) = self.prepare_search(topics, query)?;
        let (mut counts, mut result) = (EditCounts::default(), Ok(Some(PageToken::default())));
        let commit = async || {
            topic.commit_changes().await.map_err(|error| {
                AdminError::Unavailable(format!("{action} may not be durable: {error:#}"))
            })
        };
        let mut previous_count = 0;
        while let Ok(Some(token)) = result {
            if std::mem::replace(&mut previous_count, counts.edited) < counts.edited
                && topic.with_topic(|topic, _| topic.has_unflushed_spill()) == Some(true)
            {
                commit().await?;
            }
            tokio::task::yield_now().await;
            result = topic
                .with_topic(|topic, now| {
                    topic.edit_messages(action, &search, token, &mut counts, now)
                })
                .unwrap_or(Ok(None));
        }
        if let Err(error @ EditError::NoDeadLetterTopic) = result {
            return Err(AdminError::Invalid(error.to_string()));
        }
        // An earlier request whose commit failed may be why this one found nothing.
        commit().await?;
        result.map(|_| counts).map_err(|error| {
            let edited_count = counts.edited;
            AdminError::Unavailable(format!(
                "{action} failed after {edited_count} messages: {error}"
            ))
        })
    }

    fn prepare_search(
        &self,
        topics: &TopicRegistry,
        query: BrowseQuery,
    ) -> Result<(Arc<TopicHandle>, SearchQuery), AdminError> {
        let BrowseQuery { topic, channel, id, from, to, conditions, state, origin, limit, .. } =
            query;
        (self.memory.check_below(MemoryPressure::High))
            .map_err(|error| AdminError::Unavailable(error.to_string()))?;
        let filter =
            Filter::new(&conditions).map_err(|error| AdminError::Invalid(error.to_string()))?;
        let topic = topics.get(&topic).ok_or(AdminError::TopicNotFound)?;
        if channel.as_ref().is_some_and(|channel| !topic.has_channel(channel)) {
            return Err(AdminError::ChannelNotFound);
        }
        Ok((
            topic,
            SearchQuery { channel, id, timestamps: from..=to, filter, state, origin, limit },
        ))
    }
}

fn to_browsed_message(message: SearchMatch) -> BrowsedMessage {
    let (body, body_base64) = match String::from_utf8(message.body) {
        Ok(text) => (Some(text), None),
        Err(error) => (None, Some(BASE64_STANDARD.encode(error.as_bytes()))),
    };
    let origin = message.origin.map(|origin| {
        let Failure { cause, client } = origin.failure.unwrap_or_default();
        BrowsedOrigin {
            topic: origin.topic,
            channel: origin.channel,
            id: MessageId(origin.id).to_string(),
            timestamp: origin.timestamp,
            attempts: origin.attempts,
            cause,
            client: client.map(Arc::unwrap_or_clone),
        }
    });
    BrowsedMessage {
        id: MessageId(message.id).to_string(),
        timestamp: message.timestamp,
        attempts: message.attempts,
        state: Some(message.state),
        deferred_until: message.due_time,
        is_blocking: message.is_blocking,
        body,
        body_base64,
        origin,
    }
}
