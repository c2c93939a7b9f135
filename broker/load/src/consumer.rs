//! The consuming side of a load.

use anyhow::bail;

use crate::connection::Connection;
use crate::verifier::DeliveryVerifier;
use crate::{Frame, WireProtocol};

/// Finishes or requeues each message of one channel, as the verifier decides.
pub struct Consumer {
    channel: usize,
    output: Vec<u8>,
}

impl Consumer {
    /// Creates a consumer of the channel with index `channel`.
    pub fn new(channel: usize) -> Self {
        Self { channel, output: Vec::new() }
    }

    /// Reads once and writes once. Returns the number of messages finished.
    pub fn run_once<D: WireProtocol>(
        &mut self,
        protocol: D,
        connection: &mut Connection,
        verifier: &mut DeliveryVerifier,
    ) -> anyhow::Result<u64> {
        let mut finished = 0;
        connection.read(|input| {
            while let Some(frame) = protocol.decode_frame(input)? {
                match frame {
                    Frame::Message { attempts, id, body } => {
                        if verifier.verify_delivery(self.channel, attempts, body)? {
                            protocol.encode_finish(id, &mut self.output);
                            finished += 1;
                        } else {
                            protocol.encode_requeue(id, &mut self.output);
                        }
                    }
                    Frame::Heartbeat => self.output.extend_from_slice(D::HEARTBEAT_RESPONSE),
                    Frame::Ok => bail!("received an unsolicited OK on a consumer's connection"),
                }
            }
            Ok(())
        })?;
        let written = connection.write(&self.output)?;
        self.output.drain(..written);
        Ok(finished)
    }
}
