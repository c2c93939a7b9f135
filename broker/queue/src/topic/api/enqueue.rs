//! Adds messages to one channel, without a fan-out.

use nsq_log::QuotaPolicy;
use nsq_protocol::Bodies;

use crate::block::{Header, TargetCursors};
use crate::topic::block_writer::Stage;
use crate::{Now, PublishError, Topic};

impl Topic {
    /// Appends `bodies` as new messages to the backlog of `channel` alone. They are not
    /// deduplicated, filtered or retained. Returns false if there is no such channel.
    pub fn enqueue(
        &mut self,
        channel: &str,
        bodies: Bodies,
        now: Now,
    ) -> Result<bool, PublishError> {
        let Some(id) = self.cursors.find_id(channel) else { return Ok(false) };
        let header = Header { targets: TargetCursors::Only(vec![id]), ..self.create_header(now).0 };
        let mut count = 0;
        let result = self.append(bodies.0.len(), QuotaPolicy::Enforce, now, |writer| {
            count = writer.write(header, Stage::HasTargets, &[bodies]);
        });
        self.log.consume_ids(count);
        result.map(|()| true)
    }
}
