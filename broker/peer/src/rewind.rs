//! What a rewind would do.

use std::iter::Sum;

use serde::{Deserialize, Serialize};

/// The retained messages of a topic, and the effect of rewinding one channel to a given time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct RewindPreview {
    /// The number of messages that the rewind adds to the channel, before the channel's filter.
    pub count: u64,
    /// The number of all retained messages.
    pub retained: u64,
    /// The timestamp of the oldest of those.
    pub oldest: Option<u64>,
}

impl Sum for RewindPreview {
    fn sum<I: Iterator<Item = Self>>(previews: I) -> Self {
        previews.fold(Self::default(), |total, preview| Self {
            count: total.count + preview.count,
            retained: total.retained + preview.retained,
            oldest: total.oldest.into_iter().chain(preview.oldest).min(),
        })
    }
}
