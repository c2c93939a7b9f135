//! Finds what blocks a topic's publishes and deliveries. Callers sample it every few seconds.

use nsq_log::AppendError;
use nsq_peer::{BlockedKey, HungConsumer, StorageLimit};

use crate::{Now, Topic};

impl Topic {
    /// Returns the limit at which an append was rejected, while it would be rejected again.
    pub fn find_storage_limit(&mut self, now: Now) -> Option<StorageLimit> {
        self.recheck_log_limit().or_else(|| self.recheck_topic_limit(now))
    }

    fn recheck_topic_limit(&mut self, now: Now) -> Option<StorageLimit> {
        if !self.is_at_limit {
            return None;
        }
        // The check of `maxAge` reads the log, and maintenance closes the segment again.
        self.timers.schedule_periodic_maintenance(now.monotonic);
        let full_queue = self.create_limit_enforcer().find_full_queue(now).ok()?;
        self.is_at_limit = full_queue.is_some();
        let (channel, setting) = full_queue?;
        Some(StorageLimit::TopicLimit {
            is_channel: channel.is_some(),
            setting: setting.to_owned(),
        })
    }

    fn recheck_log_limit(&mut self) -> Option<StorageLimit> {
        match self.log.storage_mut().recheck_rejection()? {
            AppendError::Full { follower_hub, is_node_disk_low, .. } => {
                Some(StorageLimit::Disk { follower_hub, is_node_disk_low })
            }
            AppendError::NamespaceFull { namespace, used_bytes, limit_bytes } => {
                Some(StorageLimit::NamespaceQuota { namespace, used_bytes, limit_bytes })
            }
            AppendError::Io(_) => None,
        }
    }

    /// Returns the clients of `channel` that have stopped settling, as measured between calls.
    pub fn find_hung_consumers(&mut self, channel: &str, now: Now) -> Vec<HungConsumer> {
        let channel = self.cursors.find_channel_mut(channel);
        channel.map(|channel| channel.find_hung_consumers(now.monotonic)).unwrap_or_default()
    }

    /// Returns the key of the ordered `channel` that has been blocked the longest.
    pub fn find_blocked_key(&mut self, channel: &str, now: Now) -> Option<BlockedKey> {
        let channel = self.cursors.find_channel_mut(channel)?;
        let (message, blocked_key) = channel.find_blocking_message(now.monotonic)?;
        let (key, has_read_log) = channel.read_key(&message, &mut self.log);
        if has_read_log {
            // Maintenance closes the segment again.
            self.timers.schedule_periodic_maintenance(now.monotonic);
        }
        Some(BlockedKey { key, ..blocked_key })
    }
}
