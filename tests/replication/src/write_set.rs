//! The abstraction of a replica's files.

use std::fmt;

/// A log of unique writes. They are numbered in the order of their creation, which is also their
/// order in every log, so a bit set represents the log.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct WriteSet(u8);

impl WriteSet {
    pub fn len(self) -> u64 {
        self.0.count_ones().into()
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn insert(&mut self, write: u8) {
        self.0 |= 1 << write;
    }

    pub fn is_superset(self, other: Self) -> bool {
        self.intersection(other) == other
    }

    pub fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn intersection(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    /// Returns the first `count` writes.
    pub fn to_prefix(self, count: u64) -> Self {
        Self(self.0 ^ self.to_suffix(count).0)
    }

    /// Returns the writes after the first `count`.
    pub fn to_suffix(self, count: u64) -> Self {
        Self((0..count).fold(self.0, |bits, _| bits & bits.wrapping_sub(1)))
    }
}

impl fmt::Debug for WriteSet {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_list().entries((0..u8::BITS).filter(|i| self.0 >> i & 1 == 1)).finish()
    }
}
