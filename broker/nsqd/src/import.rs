//! Imports the queues that Go nsqd left in the data directory. Its files are never modified.
//!
//! Messages are written with sequence numbers, like a handoff's, so an interrupted import writes no
//! duplicates. `imported.json` records each queue's last imported position. That prevents finished
//! messages and deleted topics from being imported again, and finds messages that Go nsqd added
//! later.

mod diskqueue;

use std::collections::BTreeMap;
use std::fs::{File, TryLockError};

use anyhow::{Context, bail};
use nsq_catalog::{Action, CatalogKey, Change};
use nsq_log::Directory;
use serde::Deserialize;

use crate::Broker;
use diskqueue::{DiskQueueFiles, DiskQueuePosition, DiskQueueReader};

const METADATA_FILE: &str = "nsqd.dat";
const PROGRESS_FILE: &str = "imported.json";

const BATCH_BYTES: usize = 256 << 10;

/// The position of the last imported message of each queue, by Go nsqd's queue name.
type Progress = BTreeMap<String, Option<DiskQueuePosition>>;

/// The content of `nsqd.dat`.
#[derive(Deserialize)]
struct Metadata {
    topics: Option<Vec<MetadataEntry>>,
}

/// A topic or a channel in `nsqd.dat`.
#[derive(Deserialize)]
struct MetadataEntry {
    name: String,
    #[serde(default)]
    paused: bool,
    channels: Option<Vec<MetadataEntry>>,
}

/// Imports all new messages. If `directory` has Go nsqd's data, returns a file lock that prevents
/// Go nsqd from starting on it.
pub async fn import_go_data(
    broker: &Broker,
    directory: &Directory,
) -> anyhow::Result<Option<File>> {
    let Some(metadata) = directory.read(METADATA_FILE)? else { return Ok(None) };
    let lock = File::open(directory.path())?;
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) => bail!("the directory is locked by a running Go nsqd"),
        locked => locked?,
    }
    let metadata = serde_json::from_slice(&metadata).context("nsqd.dat is corrupt")?;
    let progress = directory.read(PROGRESS_FILE)?.map(|bytes| serde_json::from_slice(&bytes));
    let mut progress: Progress =
        progress.transpose().context("imported.json is corrupt")?.unwrap_or_default();

    let files = DiskQueueFiles::list(directory)?;
    let mut pause_states = collect_pause_states(metadata);
    for key in files.queues() {
        pause_states.entry(key).or_default();
    }
    pause_states.retain(|key, _| {
        let is_durable = key.is_valid() && !key.is_ephemeral();
        if !is_durable {
            tracing::warn!("IMPORT: skipping {key:?}, whose name is invalid or ephemeral");
        }
        is_durable
    });

    // Import channels first: a topic's queue fans out to all of them, after their own older
    // messages.
    let mut queues = Vec::from_iter(pause_states);
    queues.sort_by_key(|(key, _)| key.is_topic());
    let (mut queue_count, mut message_count) = (0, 0);
    for (key, is_paused) in queues {
        let name = diskqueue::format_queue_name(&key);
        let saved_position = progress.get(&name).copied();
        let mut reader = files.open(&key, saved_position.flatten())?;
        let is_new = saved_position.is_none() && is_paused.is_some();
        if !is_new && reader.peek_id()?.is_none() {
            continue;
        }
        create_queue(broker, &key, is_new && is_paused == Some(true)).await?;
        let copied_count =
            copy_messages(broker, &key, &mut reader).await.with_context(|| name.clone())?;
        (queue_count, message_count) = (queue_count + 1, message_count + copied_count);
        progress.insert(name, reader.last_position());
        if copied_count > 0 {
            save_progress(broker, directory, &progress).await?;
        }
    }
    if queue_count > 0 {
        save_progress(broker, directory, &progress).await?;
        tracing::info!(
            messages = message_count,
            "IMPORT: done; nsqd.dat and *.diskqueue.* may now be deleted"
        );
    }
    Ok(Some(lock))
}

/// Returns whether each topic and channel in `metadata` is paused.
fn collect_pause_states(metadata: Metadata) -> BTreeMap<CatalogKey, Option<bool>> {
    let mut pause_states = BTreeMap::new();
    for topic in metadata.topics.into_iter().flatten() {
        pause_states.insert(CatalogKey::for_topic(&topic.name), Some(topic.paused));
        for channel in topic.channels.into_iter().flatten() {
            pause_states
                .insert(CatalogKey::for_channel(&topic.name, &channel.name), Some(channel.paused));
        }
    }
    pause_states
}

/// Creates the topic or channel `key`, and pauses it if `is_paused`.
async fn create_queue(broker: &Broker, key: &CatalogKey, is_paused: bool) -> anyhow::Result<()> {
    let channel = key.channel.clone();
    let change = |action, channel| Change { action, topic: key.topic.clone(), channel };
    broker.catalog().apply_change(&change(Action::Create, None)).await?;
    broker.catalog().apply_change(&change(Action::Create, channel.clone())).await?;
    if is_paused {
        broker.catalog().apply_change(&change(Action::Pause, channel)).await?;
    }
    Ok(())
}

/// Copies the rest of a queue to the log, flushes it, and returns the number of messages.
async fn copy_messages(
    broker: &Broker,
    key: &CatalogKey,
    reader: &mut DiskQueueReader,
) -> anyhow::Result<u64> {
    let Some(first_id) = reader.peek_id()? else { return Ok(0) };
    let name = diskqueue::format_queue_name(key);
    tracing::info!("IMPORT: reading Go nsqd's queue {name}");
    let stream_id = first_id ^ u64::from(crc32fast::hash(name.as_bytes()));
    let topic = broker.catalog().get_or_create_topic(&key.topic)?;
    let (flush_generation, mut copied_count) = (topic.flush_generation(), 0);
    loop {
        let batch = reader.read(BATCH_BYTES)?;
        if batch.is_empty() {
            topic.request_flush(flush_generation).await.context("cannot flush the log")?;
            return Ok(copied_count);
        }
        let written = topic.with_topic(|topic, now| {
            topic.import(key.channel.as_deref(), stream_id, copied_count + 1, &batch, now)
        });
        written.context("the topic was deleted during the import")??;
        copied_count += batch.len() as u64;
        tokio::task::yield_now().await;
    }
}

/// Saves the catalog before `progress`, so that a power failure cannot lose a topic that is
/// recorded as imported.
async fn save_progress(
    broker: &Broker,
    directory: &Directory,
    progress: &Progress,
) -> anyhow::Result<()> {
    broker.catalog().save().await?;
    Ok(directory.replace(PROGRESS_FILE, &serde_json::to_vec(progress)?)?)
}
