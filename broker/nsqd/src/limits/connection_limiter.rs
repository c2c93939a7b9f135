//! Limits the connections of one port, in total and per client address.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use nsq_memory::{MemoryBudget, MemoryLimitExceeded, MemoryPressure};
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};

/// This many connections per address are accepted even under critical memory pressure, so that
/// kubelet probes and administrators can reach an overloaded broker.
const RESERVED_CONNECTIONS_PER_ADDRESS: usize = 4;

/// Why a connection was rejected.
#[derive(Debug, thiserror::Error)]
pub enum ConnectionLimitError {
    #[error("this port has reached its limit of {max_count} connections")]
    Port { max_count: usize },
    #[error("{address} has reached its limit of {count} connections to this port")]
    Address { address: IpAddr, count: usize },
    #[error(transparent)]
    Memory(#[from] MemoryLimitExceeded),
}

/// Counts open connections, and issues a [`ConnectionPermit`] for each that is within the limits.
pub struct ConnectionLimiter {
    max_count: usize,
    counts: Arc<Mutex<ConnectionCounts>>,
    memory: Arc<MemoryBudget>,
}

#[derive(Default)]
struct ConnectionCounts {
    total: usize,
    by_address: BTreeMap<IpAddr, usize>,
}

/// One connection's slot, which is released on drop.
pub struct ConnectionPermit {
    counts: Arc<Mutex<ConnectionCounts>>,
    address: IpAddr,
}

impl ConnectionLimiter {
    /// Allows one connection per `bytes_per_connection` of the memory limit. A quarter of the file
    /// descriptor limit stays available for files and other ports.
    pub fn new(memory: Arc<MemoryBudget>, bytes_per_connection: usize) -> Self {
        let max_count = (memory.limit() / bytes_per_connection).min(get_descriptor_limit() / 4 * 3);
        Self { max_count, counts: Arc::default(), memory }
    }

    /// The number of permits in use.
    pub fn connection_count(&self) -> usize {
        self.counts.lock().total
    }

    /// Acquires a permit for a connection from `address`. Clients are not authenticated yet, so a
    /// remote address may hold no more permits than remain available to others.
    pub fn try_acquire(&self, address: IpAddr) -> Result<ConnectionPermit, ConnectionLimitError> {
        let mut counts = self.counts.lock();
        let available_count = self.max_count - counts.total;
        let address_count = *counts.by_address.get(&address).unwrap_or(&0);
        if available_count == 0 {
            return Err(ConnectionLimitError::Port { max_count: self.max_count });
        }
        if address_count >= available_count && !address.is_loopback() {
            return Err(ConnectionLimitError::Address { address, count: address_count });
        }
        self.memory.check_below(if address_count < RESERVED_CONNECTIONS_PER_ADDRESS {
            MemoryPressure::Exhausted
        } else {
            MemoryPressure::Critical
        })?;
        counts.total += 1;
        counts.by_address.insert(address, address_count + 1);
        Ok(ConnectionPermit { counts: self.counts.clone(), address })
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        let mut counts = self.counts.lock();
        counts.total -= 1;
        if let Some(address_count @ 2..) = counts.by_address.remove(&self.address) {
            counts.by_address.insert(self.address, address_count - 1);
        }
    }
}

/// Returns the process's soft limit on open file descriptors.
pub(super) fn get_descriptor_limit() -> usize {
    getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn remote_address_gets_at_most_half_of_the_available_permits() {
        let limiter = ConnectionLimiter::new(Arc::new(MemoryBudget::new(100 << 20, || 0)), 1 << 20);
        let acquire_all = |address: &str| {
            Vec::from_iter(std::iter::from_fn(|| {
                limiter.try_acquire(address.parse().unwrap()).ok()
            }))
        };
        let permits = ["10.0.0.1", "10.0.0.2", "127.0.0.1"].map(acquire_all);
        assert_eq!(permits.each_ref().map(Vec::len), [50, 25, 25]);
        drop(permits);
        assert!(limiter.counts.lock().by_address.is_empty());
        assert_eq!(acquire_all("::1").len(), 100);
    }
}
