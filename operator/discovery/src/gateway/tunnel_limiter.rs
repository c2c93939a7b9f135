//! Bounds the open tunnels, and shares them fairly among namespaces.

use std::collections::HashMap;

use nsq_catalog::AdminError;
use parking_lot::Mutex;
use tokio::sync::oneshot;

/// About 50 MiB of buffers.
const MAX_TUNNEL_COUNT: usize = 512;
/// For a namespace's editors, and again for its viewers. `tail` needs one for each topic and hub.
const MAX_NAMESPACE_TUNNEL_COUNT: usize = 64;

/// A namespace, and whether the tunnel is an editor's.
type Holder = (String, bool);

/// Each holder's open tunnels, oldest first. Dropping a sender evicts its tunnel.
#[derive(Default)]
pub struct TunnelLimiter(Mutex<HashMap<Holder, Vec<oneshot::Sender<()>>>>);

/// Counts as one tunnel until it is dropped or evicted.
pub struct TunnelPermit(oneshot::Receiver<()>);

impl TunnelLimiter {
    /// Returns a permit for one more tunnel of `namespace`. At [`MAX_TUNNEL_COUNT`], it evicts the
    /// oldest tunnel of the holder that has the most, unless the caller would then have more.
    pub fn try_acquire(
        &self,
        namespace: &str,
        is_editor: bool,
    ) -> Result<TunnelPermit, AdminError> {
        let holder = (namespace.to_owned(), is_editor);
        let mut holders = self.0.lock();
        holders.retain(|_, tunnels| {
            tunnels.retain(|tunnel| !tunnel.is_closed());
            !tunnels.is_empty()
        });
        let own_count = holders.get(&holder).map_or(0, Vec::len);
        let total_count: usize = holders.values().map(Vec::len).sum();
        let create_error = || {
            AdminError::Unavailable(format!(
                "too many nsqctl connections: the namespace {namespace} has {own_count} of at most \
                 {MAX_NAMESPACE_TUNNEL_COUNT}, and all have {total_count} of at most \
                 {MAX_TUNNEL_COUNT}"
            ))
        };
        if own_count >= MAX_NAMESPACE_TUNNEL_COUNT {
            return Err(create_error());
        }
        if total_count >= MAX_TUNNEL_COUNT {
            let largest = holders.values_mut().max_by_key(|tunnels| tunnels.len());
            let largest = largest.filter(|tunnels| tunnels.len() > own_count + 1);
            drop(largest.ok_or_else(create_error)?.remove(0));
        }
        let (sender, receiver) = oneshot::channel();
        holders.entry(holder).or_default().push(sender);
        Ok(TunnelPermit(receiver))
    }
}

impl TunnelPermit {
    /// Completes when another holder has taken the permit, and the tunnel must close.
    pub async fn wait_for_eviction(self) {
        self.0.await.ok();
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn acquire_all(limiter: &TunnelLimiter, namespace: &str, is_editor: bool) -> Vec<TunnelPermit> {
        std::iter::from_fn(|| limiter.try_acquire(namespace, is_editor).ok()).collect()
    }

    #[test]
    fn limit_of_a_namespace_affects_no_other_and_no_other_role() {
        let limiter = TunnelLimiter::default();
        let mut permits = acquire_all(&limiter, "shop", false);
        assert_eq!(permits.len(), MAX_NAMESPACE_TUNNEL_COUNT);
        assert!(limiter.try_acquire("shop", true).is_ok());
        assert!(limiter.try_acquire("payments", false).is_ok());
        permits.pop();
        assert!(limiter.try_acquire("shop", false).is_ok());
    }

    #[test]
    fn full_gateway_evicts_from_the_largest_holders_until_shares_are_equal() {
        let limiter = TunnelLimiter::default();
        let mut groups = vec![vec![limiter.try_acquire("small", true).unwrap()]];
        for namespace in ["a", "b", "c", "d"] {
            groups.extend([false, true].map(|role| acquire_all(&limiter, namespace, role)));
        }
        groups.push(acquire_all(&limiter, "late", true));
        let open_counts = Vec::from_iter(groups.into_iter().map(|permits| {
            let evictions =
                permits.into_iter().map(|permit| permit.wait_for_eviction().now_or_never());
            evictions.filter(Option::is_none).count()
        }));
        assert_eq!(open_counts.iter().sum::<usize>(), MAX_TUNNEL_COUNT);
        assert_eq!(open_counts[0], 1);
        assert!(open_counts[1..].iter().all(|count| [56, 57].contains(count)), "{open_counts:?}");
    }
}
