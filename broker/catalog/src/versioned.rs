use serde::{Deserialize, Serialize};

/// A last-writer-wins register, serialized as `[version, value]`.
///
/// Merging takes the maximum. Equal versions are ordered by value, so all brokers agree.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(from = "(u64, T)", into = "(u64, T)", bound(serialize = "T: Clone + Serialize"))]
pub(crate) struct Versioned<T> {
    /// The time or revision of the write, in nanoseconds since the Unix epoch.
    pub version: u64,
    pub value: T,
}

impl<T: Ord> Versioned<T> {
    /// Keeps the later of the two writes.
    pub fn merge(&mut self, other: Self) {
        self.merge_with_priority(other, |_| false);
    }

    /// Like [`Self::merge`], but among equal versions a value that `has_priority` is kept.
    pub fn merge_with_priority(&mut self, other: Self, has_priority: impl Fn(&T) -> bool) {
        if (other.version, has_priority(&other.value), &other.value)
            > (self.version, has_priority(&self.value), &self.value)
        {
            *self = other;
        }
    }
}

impl<T> From<(u64, T)> for Versioned<T> {
    fn from((version, value): (u64, T)) -> Self {
        Self { version, value }
    }
}

impl<T> From<Versioned<T>> for (u64, T) {
    fn from(Versioned { version, value }: Versioned<T>) -> Self {
        (version, value)
    }
}
