//! The link from a sidecar that is shutting down to one hub's unreplicated store.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use nsq_peer::LinkPurpose;
use tokio::time::sleep;

use super::connector::{Connector, open_link};
use super::link_set::{REDIAL_DELAY, WarningFilter};
use super::run_client_link;
use crate::Broker;

/// Waits until `broker` requests an unreplicated store, and then keeps a link to one until the broker
/// closes its links. It tries the hubs in the order in which they respond.
pub async fn run_store_link_loop(broker: &Arc<Broker>, connector: &dyn Connector) {
    // It cannot fail, since the broker holds the sender.
    _ = broker.peers().watch_store_request().wait_for(|is_requested| *is_requested).await;
    let purpose = LinkPurpose::UnreplicatedStore;
    let dial = |address, delay| async move {
        sleep(delay).await;
        (address, open_link(broker, connector, address, purpose).await)
    };
    // `warnings` has an entry for each address that is being dialed.
    let (mut attempts, mut warnings) = (FuturesUnordered::new(), BTreeMap::new());
    let mut address_changes = broker.hub_addresses().subscribe();
    loop {
        for address in broker.hub_addresses().collect_addresses() {
            warnings.entry(address).or_insert_with(|| {
                attempts.push(dial(address, Duration::ZERO));
                WarningFilter::default()
            });
        }
        let (address, link) = tokio::select! {
            _ = address_changes.changed() => continue,
            Some(attempt) = attempts.next() => attempt,
        };
        let result = async { run_client_link(broker.clone(), link?, purpose, &drop).await };
        let Err(error) = result.await else { return };
        let message = format!("no link to the unreplicated store at {address}: {error}");
        warnings.entry(address).or_default().log_if_changed(message);
        attempts.push(dial(address, REDIAL_DELAY));
    }
}
