/// Where a consumer's next messages come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Source {
    /// The due entries of the delay queue.
    DelayQueue,
    /// The backlog, through the sequencer if there is one.
    Backlog,
    /// The upstream with this index.
    Upstream(usize),
}

/// The number of sources that are not upstreams.
pub(super) const LOCAL_SOURCE_COUNT: usize = 2;

/// Alternates between sources, so that none starves another.
#[derive(Debug, Default)]
pub(super) struct SourceRotation {
    index: usize,
    /// Retries mostly come singly and other messages in ranges. So the delay queue stays the current
    /// source until it has supplied as many messages as the others did.
    retry_allowance: u64,
}

impl SourceRotation {
    /// Returns the current one of `source_count` sources.
    pub fn select_source(&mut self, source_count: usize) -> Source {
        self.index %= source_count;
        match self.index {
            0 => Source::DelayQueue,
            1 => Source::Backlog,
            index => Source::Upstream(index - LOCAL_SOURCE_COUNT),
        }
    }

    /// Records that the current source has supplied `taken_count` messages.
    pub fn advance(&mut self, taken_count: u64) {
        if self.index > 0 {
            self.index += 1;
            self.retry_allowance += taken_count;
        } else if (1..self.retry_allowance).contains(&taken_count) {
            self.retry_allowance -= taken_count;
        } else {
            (self.index, self.retry_allowance) = (1, 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Source::{Backlog, DelayQueue};
    use super::*;

    #[test]
    fn single_retries_match_the_size_of_the_last_range() {
        let mut rotation = SourceRotation::default();
        let sources = [0, 3, 1, 1, 1, 3].map(|taken_count| {
            let source = rotation.select_source(LOCAL_SOURCE_COUNT);
            rotation.advance(taken_count);
            source
        });
        assert_eq!(sources, [DelayQueue, Backlog, DelayQueue, DelayQueue, DelayQueue, Backlog]);
    }
}
