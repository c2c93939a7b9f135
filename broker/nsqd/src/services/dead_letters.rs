//! Moves dead letters to their dead-letter topic, and redrives them. A message is flushed at its
//! destination before it is removed from its source.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use nsq_catalog::{AdminError, CatalogKey};
use nsq_protocol::name;
use tokio::sync::mpsc;

use super::{CatalogService, TopicRegistry};
use crate::worker::TopicHandle;

/// The delay after an attempt in which no channel of a topic could move its dead letters.
const RETRY_BACKOFF: Duration = Duration::from_secs(2);

/// Starts a task for each topic that reports dead letters through `receiver`.
pub async fn run_dead_letter_loop(
    catalog: Arc<CatalogService>,
    mut receiver: mpsc::UnboundedReceiver<Arc<TopicHandle>>,
) {
    while let Some(topic) = receiver.recv().await {
        tokio::spawn(move_dead_letters(catalog.clone(), topic));
    }
}

/// Moves one batch for each channel. The topic reports again if more remain.
async fn move_dead_letters(catalog: Arc<CatalogService>, source: Arc<TopicHandle>) {
    let channels: Option<Vec<_>> = source.with_topic(|topic, _| {
        topic.iter_channels_with_dead_letters().map(str::to_owned).collect()
    });
    let mut has_succeeded = false;
    for channel in channels.unwrap_or_default() {
        match move_batch(&catalog, &source, &channel).await {
            Ok(()) => has_succeeded = true,
            Err(error) => tracing::warn!(
                topic = source.name(),
                channel,
                "cannot move dead letters, which remain in their channel: {error:#}"
            ),
        }
    }
    if !has_succeeded {
        tokio::time::sleep(RETRY_BACKOFF).await;
    }
    source.end_dead_letter_move();
}

async fn move_batch(
    catalog: &CatalogService,
    source: &TopicHandle,
    channel: &str,
) -> anyhow::Result<()> {
    let name = find_dead_letter_topic(catalog, source.name(), channel)
        .context("the channel has no dead-letter topic")?;
    let batch = source.with_topic(|topic, _| topic.read_dead_letters(source.name(), channel));
    let Some(batch) = batch.transpose()? else { return Ok(()) };
    let destination = catalog.get_or_create_topic(&name)?;
    let generation = destination.flush_generation();
    destination
        .with_topic(|topic, now| topic.publish_dead_letters(&batch, now))
        .with_context(|| format!("dead-letter topic {name} was deleted"))??;
    (destination.request_flush(generation).await)
        .with_context(|| format!("cannot flush dead-letter topic {name}"))?;
    source.with_topic(|topic, now| topic.remove_dead_letters(&batch, now));
    Ok(())
}

/// Moves a channel's dead letters back to it, or only the one with `message_id`. Returns the count.
pub async fn redrive_dead_letters(
    catalog: &CatalogService,
    topics: &TopicRegistry,
    topic_name: &str,
    channel: &str,
    message_id: Option<u64>,
) -> Result<u64, AdminError> {
    let destination = topics.get(topic_name).ok_or(AdminError::TopicNotFound)?;
    if !destination.has_channel(channel) {
        return Err(AdminError::ChannelNotFound);
    }
    let source_name = find_dead_letter_topic(catalog, topic_name, channel)
        .ok_or_else(|| AdminError::Invalid("the channel has no deadLetter setting".to_owned()))?;
    let Some(source) = topics.get(&source_name) else { return Ok(0) };
    let _redrive_guard = source.lock_redrive().await;
    let redrive =
        source.with_topic(|topic, _| topic.begin_redrive(topic_name, channel, message_id));
    let Some(mut redrive) = redrive else { return Ok(0) };

    let commit = async |moved_count| {
        source.commit_changes().await.map_err(|error| {
            AdminError::Unavailable(format!(
                "redrive failed after {moved_count} messages: {error:#}"
            ))
        })
    };
    let mut moved_count = 0;
    while let Some(batch) =
        source.with_topic(|topic, now| topic.read_redrive_batch(&mut redrive, now))
    {
        let create_error = move |cause: &dyn Display| {
            AdminError::Unavailable(format!("redrive failed after {moved_count} messages: {cause}"))
        };
        let Some(batch) = batch.map_err(|error| create_error(&error))? else { break };
        if batch.count() > 0 {
            let generation = destination.flush_generation();
            let is_restored = destination
                .with_topic(|topic, now| topic.restore_dead_letters(channel, &batch, now))
                .transpose()
                .map_err(|error| create_error(&error))?;
            if is_restored != Some(true) {
                return Err(AdminError::ChannelNotFound);
            }
            (destination.request_flush(generation).await)
                .map_err(|_| create_error(&format_args!("cannot flush topic {topic_name}")))?;
        }
        source.with_topic(|topic, now| topic.remove_dead_letters(&batch, now));
        moved_count += batch.count();
        if source.with_topic(|topic, _| topic.has_unflushed_spill()) == Some(true) {
            commit(moved_count).await?;
        }
        tokio::task::yield_now().await;
    }
    // Otherwise a failover could make the messages redrivable again.
    commit(moved_count).await?;
    Ok(moved_count)
}

/// Returns the name of a channel's dead-letter topic, if it has a valid one.
fn find_dead_letter_topic(catalog: &CatalogService, topic: &str, channel: &str) -> Option<String> {
    let name = catalog.read(|catalog| {
        let settings = catalog.get(&CatalogKey::for_channel(topic, channel))?.channel_settings()?;
        Some(settings.dead_letter.as_ref()?.resolve_topic_name(topic, channel))
    });
    name.filter(|name| name::is_valid(name))
}
