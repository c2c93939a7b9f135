//! Computes the catalog deltas that one link sends.

use std::collections::BTreeSet;
use std::ops::Range;

use bytes::Bytes;
use nsq_catalog::{CatalogKey, CreationPolicy, DefaultAcks, UpdateScope};
use nsq_peer::{CATALOG_PARTS_VERSION, CatalogDelta};

use super::outbox::Outbox;
use crate::Broker;
use crate::services::EncodedPart;

/// A delta with more entries is sent in parts, between which both ends serve their other tasks.
const MAX_DELTA_ENTRY_COUNT: usize = 1024;
const PART_ENTRY_COUNT: usize = 256;

/// The catalog state that a link's peer has been sent.
#[derive(Debug, Default)]
pub struct CatalogSync {
    advertises_ephemeral_channels: bool,
    supports_parts: bool,
    /// The peer has every change of an entry up to this sequence number.
    sent_sequence: u64,
    /// Whether the peer also has the revision at `sent_sequence`.
    is_delta_complete: bool,
    /// The last revision, default level, creation policy and `lacks_history`.
    sent_header: Option<(u64, Option<DefaultAcks>, CreationPolicy, bool)>,
    sent_ephemeral_channels: BTreeSet<CatalogKey>,
    transfer: Option<PartTransfer>,
}

/// The progress of a delta that is sent in parts.
#[derive(Debug)]
struct PartTransfer {
    /// The catalog's sequence number at the start.
    end_sequence: u64,
    next_topic: String,
}

/// The changes between two sequence numbers of the catalog.
struct PendingDelta {
    sequences: Range<u64>,
    /// It has no entries if `cached_frame` is set.
    delta: CatalogDelta,
    cached_frame: Option<Bytes>,
}

impl CatalogSync {
    /// A hub sets `advertises_ephemeral_channels` on its links from brokers that lead no shard.
    pub fn new(advertises_ephemeral_channels: bool, link_version: u32) -> Self {
        let supports_parts = link_version >= CATALOG_PARTS_VERSION;
        Self { advertises_ephemeral_channels, supports_parts, ..Self::default() }
    }

    /// Whether [`Self::send_next_part`] must be called.
    pub fn has_unsent_parts(&self) -> bool {
        self.transfer.is_some()
    }

    /// Sends the next part of a large delta. The last is followed by the changes since the first.
    pub fn send_next_part(&mut self, broker: &Broker, outbox: &mut Outbox) {
        let Some(PartTransfer { end_sequence, next_topic }) = self.transfer.take() else { return };
        let encode_part = || {
            let (sequence, (update, next_topic)) = broker.catalog().read(|catalog| {
                let (start, scope) = (self.sent_sequence, select_scope(broker));
                (
                    catalog.sequence(),
                    catalog.collect_part(start, scope, &next_topic, PART_ENTRY_COUNT),
                )
            });
            let frame = CatalogDelta { update, ephemeral_channels: None }.encode_frame();
            EncodedPart { frame: frame.into_boxed_slice().into(), next_topic, sequence }
        };
        // Every sidecar requests the full catalog from a shard that opens.
        let part = if self.sent_sequence == 0 && broker.leadership().is_some() {
            broker.catalog().delta_cache().get_or_encode_part(
                &next_topic,
                end_sequence,
                encode_part,
            )
        } else {
            encode_part()
        };
        outbox.send_shared(part.frame);
        self.transfer = part.next_topic.map(|next_topic| PartTransfer { end_sequence, next_topic });
        if self.transfer.is_none() {
            (self.sent_sequence, self.is_delta_complete) = (end_sequence, false);
            self.send_changes(broker, outbox);
        }
    }

    /// Sends the catalog's changes since the last call, if any, or starts to send them in parts. The
    /// first call always sends a delta.
    pub fn send_changes(&mut self, broker: &Broker, outbox: &mut Outbox) {
        let Some(PendingDelta { sequences, delta, cached_frame }) = self.collect_delta(broker)
        else {
            return;
        };
        let update = &delta.update;
        let header =
            (update.revision, update.default_acks, update.creation_policy, update.lacks_history);
        if self.sent_header.replace(header) != Some(header)
            || cached_frame.is_some()
            || delta.ephemeral_channels.is_some()
            || delta.update.quotas.is_some()
            || !delta.update.entries.is_empty()
        {
            let cache = broker.catalog().delta_cache();
            outbox
                .send_shared(cached_frame.unwrap_or_else(|| cache.encode_frame(sequences, &delta)));
        }
        if let Some(channels) = delta.ephemeral_channels {
            self.sent_ephemeral_channels = channels;
        }
    }

    /// Returns the changes since `sent_sequence` and advances it. Returns `None` if it is current, or
    /// if the changes are sent in parts.
    fn collect_delta(&mut self, broker: &Broker) -> Option<PendingDelta> {
        broker.catalog().read(|catalog| {
            let sequences = self.sent_sequence..catalog.sequence();
            if self.transfer.is_some() || sequences.is_empty() && self.is_delta_complete {
                return None;
            }
            if self.supports_parts
                && catalog.has_more_changes_than(sequences.start, MAX_DELTA_ENTRY_COUNT)
            {
                self.transfer =
                    Some(PartTransfer { end_sequence: sequences.end, next_topic: String::new() });
                return None;
            }
            (self.sent_sequence, self.is_delta_complete) = (sequences.end, true);
            let ephemeral_channels = self
                .advertises_ephemeral_channels
                .then(|| catalog.iter_ephemeral_channels().cloned().collect())
                .filter(|channels| *channels != self.sent_ephemeral_channels);
            let cached_frame =
                broker.catalog().delta_cache().find_frame(&sequences, &ephemeral_channels);
            let start = if cached_frame.is_some() { sequences.end } else { sequences.start };
            let update = catalog.collect_changes_since(start, select_scope(broker));
            let delta = CatalogDelta { update, ephemeral_channels };
            Some(PendingDelta { sequences, delta, cached_frame })
        })
    }
}

fn select_scope(broker: &Broker) -> UpdateScope {
    if broker.node().is_in_client_pod() { UpdateScope::CreatedLocally } else { UpdateScope::All }
}
