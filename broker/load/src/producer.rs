//! The publishing side of a load.

use std::ops::Range;

use anyhow::{Context, bail};
use memchr::memmem;

use crate::connection::{CHUNK_LEN, Connection};
use crate::verifier::DeliveryVerifier;
use crate::{Frame, WireProtocol, Workload, body};

/// Repeatedly sends pre-encoded commands, changing only the sequence numbers in their bodies.
pub struct Producer {
    commands: Vec<u8>,
    command_len: usize,
    /// The offset of each body within a command.
    body_offsets: Vec<usize>,
    unsent: Range<usize>,
    pending_commands: u64,
}

impl Producer {
    /// Encodes the commands that publish to `topic`.
    pub fn new(protocol: impl WireProtocol, topic: &str, workload: &Workload) -> Self {
        let body = body::build_template(workload);
        let command = protocol.encode_publish(topic, workload.method, &body);
        let commands_per_write = workload.pipeline.min(CHUNK_LEN.div_ceil(command.len()) as u64);
        Self {
            commands: command.repeat(commands_per_write as usize),
            command_len: command.len(),
            body_offsets: memmem::find_iter(&command, &body).collect(),
            unsent: 0..0,
            pending_commands: 0,
        }
    }

    /// Reads once and writes once, sending at most `command_limit` commands. Returns the number of
    /// messages acknowledged.
    pub fn run_once(
        &mut self,
        protocol: impl WireProtocol,
        connection: &mut Connection,
        verifier: &mut DeliveryVerifier,
        command_limit: u64,
    ) -> anyhow::Result<u64> {
        let mut ok_count = 0;
        connection.read(|input| {
            while let Some(frame) = protocol.decode_frame(input)? {
                match frame {
                    Frame::Ok => ok_count += 1,
                    Frame::Heartbeat => {}
                    Frame::Message { .. } => bail!("received a message on a producer's connection"),
                }
            }
            Ok(())
        })?;
        self.pending_commands = self
            .pending_commands
            .checked_sub(ok_count)
            .context("received more OKs than commands were sent")?;
        let acknowledged = ok_count * self.body_offsets.len() as u64;
        verifier.record_acknowledged(acknowledged);

        if self.unsent.is_empty() {
            self.unsent = 0..0;
            let allowed = command_limit.min(verifier.workload().pipeline - self.pending_commands);
            for command in self.commands.chunks_mut(self.command_len).take(allowed as usize) {
                for &offset in &self.body_offsets {
                    verifier.record_sent(&mut command[offset..]);
                }
                self.unsent.end += command.len();
                self.pending_commands += 1;
            }
        }
        self.unsent.start += connection.write(&self.commands[self.unsent.clone()])?;
        Ok(acknowledged)
    }

    /// Returns whether the pipeline has capacity for another command.
    pub fn can_send(&self, workload: &Workload) -> bool {
        self.pending_commands < workload.pipeline
    }
}
