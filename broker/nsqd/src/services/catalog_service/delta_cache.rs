//! Shares large catalog deltas among links. A full catalog can have tens of megabytes, and a
//! thousand sidecars request it at once when a hub starts.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;

use bytes::Bytes;
use nsq_catalog::CatalogKey;
use nsq_peer::CatalogDelta;
use parking_lot::Mutex;

/// Shorter frames are cheap to encode for each link. Each step of a large revision is longer.
const MIN_CACHED_LEN: usize = 4 << 10;
/// The full catalog and the latest change, each with and without ephemeral channels.
const MAX_FRAME_COUNT: usize = 4;

/// The large delta frames that end at the catalog's latest sequence number.
#[derive(Debug, Default)]
pub struct DeltaCache {
    frames: Mutex<VecDeque<CachedFrame>>,
    /// The parts of the full catalog, by their first topic.
    parts: Mutex<BTreeMap<String, EncodedPart>>,
}

/// The frame of a [`nsq_catalog::Catalog::collect_part`].
#[derive(Clone, Debug)]
pub struct EncodedPart {
    pub frame: Bytes,
    /// The first topic of the next part, if there is one.
    pub next_topic: Option<String>,
    /// The catalog's sequence number when it was collected.
    pub sequence: u64,
}

#[derive(Debug)]
struct CachedFrame {
    sequences: Range<u64>,
    ephemeral_channels: Option<BTreeSet<CatalogKey>>,
    frame: Bytes,
}

impl DeltaCache {
    /// Returns the frame with the changes between two `sequences` and with `ephemeral_channels`.
    pub fn find_frame(
        &self,
        sequences: &Range<u64>,
        ephemeral_channels: &Option<BTreeSet<CatalogKey>>,
    ) -> Option<Bytes> {
        let mut frames = self.frames.lock();
        frames.retain(|cached| cached.sequences.end >= sequences.end);
        let is_match = |cached: &&CachedFrame| {
            (&cached.sequences, &cached.ephemeral_channels) == (sequences, ephemeral_channels)
        };
        frames.iter().find(is_match).map(|cached| cached.frame.clone())
    }

    /// Encodes `delta`, which has the changes between two `sequences`, and caches a large frame.
    pub fn encode_frame(&self, sequences: Range<u64>, delta: &CatalogDelta) -> Bytes {
        let frame = Bytes::from(delta.encode_frame().into_boxed_slice());
        if frame.len() >= MIN_CACHED_LEN {
            let (mut frames, ephemeral_channels) =
                (self.frames.lock(), delta.ephemeral_channels.clone());
            frames.push_front(CachedFrame { sequences, ephemeral_channels, frame: frame.clone() });
            frames.truncate(MAX_FRAME_COUNT);
        }
        frame
    }

    /// Returns the part of the full catalog that starts at `first_topic`, as of `min_sequence` or
    /// later. It calls `encode_part` unless that is cached.
    pub fn get_or_encode_part(
        &self,
        first_topic: &str,
        min_sequence: u64,
        encode_part: impl FnOnce() -> EncodedPart,
    ) -> EncodedPart {
        self.parts.lock().retain(|_, part| part.sequence >= min_sequence);
        let cached = self.parts.lock().get(first_topic).cloned();
        cached.unwrap_or_else(|| {
            let part = encode_part();
            self.parts.lock().insert(first_topic.to_owned(), part.clone());
            part
        })
    }
}

#[cfg(test)]
mod tests {
    use nsq_catalog::CatalogUpdate;

    use super::*;

    #[test]
    fn only_identical_deltas_share_a_frame_until_the_catalog_changes() {
        let creations = (0..3000).map(|index| (CatalogKey::for_topic(&format!("t{index}")), 1));
        let update = CatalogUpdate::from_creations(creations);
        let cache = DeltaCache::default();
        let frame = cache.encode_frame(0..9, &CatalogDelta { update, ephemeral_channels: None });
        assert_eq!(cache.find_frame(&(0..9), &None).unwrap().as_ptr(), frame.as_ptr());
        assert_eq!(cache.find_frame(&(0..9), &Some(BTreeSet::new())), None);
        assert_eq!(cache.find_frame(&(1..9), &None), None);
        assert_eq!(cache.find_frame(&(0..10), &None), None);
        assert!(frame.is_unique());
    }
}
