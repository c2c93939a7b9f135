//! Creates, deletes, pauses, empties and rewinds channels, as a [`DesiredTopic`] specifies.

use std::collections::BTreeSet;
use std::io;

use nsq_peer::RewindPreview;

use crate::channel::Channel;
use crate::cursor::Backlog;
use crate::topic::UnclaimedMessages;
use crate::{
    CursorId, DesiredChannel, DesiredTopic, FIRST_CHANNEL_CURSOR, HandoffTarget, NEVER, Nanos, Now,
    RETENTION_CURSOR, TOPIC_CURSOR, Topic,
};

impl Topic {
    /// Makes the topic match `desired`, and checkpoints the changes. After an error, call it again.
    pub fn reconcile(&mut self, desired: &DesiredTopic, now: Now) -> io::Result<()> {
        (self.is_paused, self.routing) = (desired.is_paused, desired.routing);
        self.log.storage_mut().set_namespace_quota(desired.namespace_quota.clone());
        if self.settings != desired.settings {
            self.settings = desired.settings.clone();
            self.timers.schedule_maintenance(now.monotonic);
        }
        let result = self.update_cursors(now, |topic| topic.reconcile_cursors(desired, now));
        self.wake_links(now);
        self.write_required_checkpoint(now)?;
        result
    }

    /// Counts what a rewind of `channel` to `start_time` would add. Returns `None` if there is no
    /// such channel.
    pub fn preview_rewind(
        &mut self,
        channel: &str,
        start_time: Nanos,
        now: Now,
    ) -> io::Result<Option<RewindPreview>> {
        let Some(id) = self.cursors.find_id(channel) else { return Ok(None) };
        let (mut all, selected) =
            (self.read_retained(0, now)?, self.read_retained(start_time, now)?);
        Ok(Some(RewindPreview {
            count: self.cursors[id].cursor().preview_rewind(&selected, &mut self.log)?,
            oldest: all.peek_head(&mut self.log)?.map(|head| head.range.timestamp()),
            retained: all.count(),
        }))
    }

    /// Moves the topic cursor's messages to the channels, unless the topic is paused.
    pub(super) fn fan_out_topic_cursor(&mut self) {
        let is_clustered = self.config.is_clustered;
        let is_recipient = |channel: &Channel| {
            !(channel.is_orphaned() || (is_clustered && channel.is_ephemeral()))
        };
        if !self.is_paused {
            self.cursors.fan_out_topic_cursor(is_recipient, &mut self.log);
        }
    }

    /// An error in one cursor does not stop the others. The first error is returned.
    fn reconcile_cursors(&mut self, desired: &DesiredTopic, now: Now) -> io::Result<()> {
        let desired_names: BTreeSet<_> =
            desired.channels.iter().map(|channel| channel.name.as_str()).collect();
        for id in self.cursors.remove_channels(|name| !desired_names.contains(name)) {
            self.sender.detach_cursor(id, NEVER);
        }
        self.cursors.get_internal_mut(TOPIC_CURSOR).set_created(desired.creation_time);
        let ids: Vec<_> =
            desired.channels.iter().map(|channel| self.configure_channel(channel)).collect();
        self.unclaimed = UnclaimedMessages::default();
        self.reconcile_lease();
        self.appender.configure(&self.settings, self.is_paused, &self.cursors);

        let mut result = Ok(());
        for id in TOPIC_CURSOR..FIRST_CHANNEL_CURSOR {
            result = result.and(self.empty_cursor(id, desired.empty_cutoff_time));
        }
        for (id, channel) in ids.iter().zip(&desired.channels) {
            result = result.and(self.empty_cursor(*id, channel.empty_cutoff_time));
        }
        self.fan_out_topic_cursor();
        for (id, channel) in ids.iter().zip(&desired.channels) {
            result = result.and(self.rewind_channel(*id, channel, now));
        }
        result
    }

    /// Creates or updates a channel, and returns its id.
    fn configure_channel(&mut self, desired: &DesiredChannel) -> CursorId {
        let (is_new, is_first) =
            (!self.has_channel(&desired.name), self.cursors.channel_count() == 0);
        let channel = self.cursors.get_or_create_channel(&desired.name);
        channel.configure(desired, self.routing.cursor_target != HandoffTarget::None);
        if is_new {
            self.unclaimed.copy_to(channel, is_first, &mut self.log);
        }
        channel.cursor().id()
    }

    fn empty_cursor(&mut self, id: CursorId, cutoff_time: Nanos) -> io::Result<()> {
        if self.cursors.empty(id, cutoff_time, &mut self.log)? {
            self.sender.detach_cursor(id, cutoff_time);
        }
        Ok(())
    }

    /// Applies a new rewind request, or a new channel's `startFrom`.
    fn rewind_channel(
        &mut self,
        id: CursorId,
        desired: &DesiredChannel,
        now: Now,
    ) -> io::Result<()> {
        let request_time = desired.last_rewind.map_or(0, |rewind| rewind.request_time);
        let start_time = match self.cursors[id].cursor().rewind_request_time() {
            Some(applied_time) if applied_time >= request_time => return Ok(()),
            None if desired.last_rewind.is_none() => {
                let start_from = desired.settings.start_from.as_deref();
                start_from.and_then(|text| nsq_settings::parse_timestamp(text).ok())
            }
            _ => desired.last_rewind.map(|rewind| rewind.target_time),
        };
        if let Some(start_time) = start_time {
            let retained = self.read_retained(start_time, now)?;
            self.cursors.rewind(id, &retained, &mut self.log)?;
        }
        self.cursors
            .get_mut(id)
            .into_iter()
            .for_each(|queue| queue.cursor_mut().set_rewind_request_time(request_time));
        Ok(())
    }

    fn read_retained(&mut self, start_time: Nanos, now: Now) -> io::Result<Backlog> {
        let cursor = self.cursors[RETENTION_CURSOR].cursor();
        self.compute_retention_bounds(now).read_since(start_time, cursor, &mut self.log)
    }
}
