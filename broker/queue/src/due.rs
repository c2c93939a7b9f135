use serde::{Deserialize, Serialize};

use crate::Nanos;
use crate::clock_shift::ClockShift;

/// The encoding of [`Due::DeadLetter`], on disk and in handoffs.
const DEAD_LETTER_ENCODING: u64 = 3 << 62;

/// Every value from here on decodes to [`Due::DeadLetter`]. A handoff sends a due time as a delay,
/// so the value changes by the difference between two brokers' clocks.
const MIN_DEAD_LETTER_ENCODING: u64 = 1 << 63;

/// When a message outside the backlog can be delivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(from = "u64", into = "u64")]
pub(crate) enum Due {
    /// At this time on the monotonic clock.
    At(Nanos),
    /// Never: it has reached `maxAttempts`, and waits to be moved to the dead-letter topic.
    DeadLetter,
}

impl Due {
    /// Due now, and ahead of every message that has a real due time.
    pub const IMMEDIATELY: Self = Self::At(0);

    /// Decodes a delay relative to `now`. Returns `None` for no delay.
    pub fn from_delay(delay: Nanos, now: Nanos) -> Option<Self> {
        (delay > 0).then(|| now.saturating_add(delay).into())
    }

    /// Encodes the due time as a delay relative to `now`.
    pub fn to_delay(self, now: Nanos) -> Nanos {
        u64::from(self).saturating_sub(now)
    }

    /// Returns the due time, or `None` for a dead letter.
    pub fn time(self) -> Option<Nanos> {
        match self {
            Self::At(time) => Some(time),
            Self::DeadLetter => None,
        }
    }

    /// Converts a stored due time to this process's clock.
    pub fn shift(self, shift: ClockShift) -> Self {
        match self {
            Self::IMMEDIATELY | Self::DeadLetter => self,
            Self::At(time) => Self::At(shift.apply(time).min(MIN_DEAD_LETTER_ENCODING - 1)),
        }
    }
}

impl From<u64> for Due {
    fn from(encoded: u64) -> Self {
        if encoded >= MIN_DEAD_LETTER_ENCODING { Self::DeadLetter } else { Self::At(encoded) }
    }
}

impl From<Due> for u64 {
    fn from(due: Due) -> Self {
        due.time().unwrap_or(DEAD_LETTER_ENCODING)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_support::NOW;

    #[test]
    fn dead_letter_survives_a_handoff_between_different_clocks() {
        let delay = Due::DeadLetter.to_delay(NOW.monotonic);
        for receiver_time in [0, NOW.monotonic, 2 * NOW.monotonic] {
            assert_eq!(Due::from_delay(delay, receiver_time), Some(Due::DeadLetter));
        }
    }

    #[test]
    fn past_due_time_is_sent_as_no_delay() {
        assert_eq!(Due::from_delay(Due::At(5).to_delay(9), 100), None);
        assert_eq!(Due::from_delay(Due::At(9).to_delay(5), 100), Some(Due::At(104)));
    }
}
