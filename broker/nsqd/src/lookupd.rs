//! Integration with nsqlookupd: registers this broker's topics and channels.

mod registration;

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::task::JoinSet;

use crate::{Broker, Host};

/// Registers the topics and channels of the front broker of `host`.
pub async fn run_registration_loop(host: Arc<Host>) {
    let mut shards = host.watch_shards();
    loop {
        let front = host.front();
        let wait_for_new_front =
            async { while shards.changed().await.is_ok() && Arc::ptr_eq(&front, &host.front()) {} };
        tokio::select! {
            () = register_broker(front.clone()) => return,
            () = wait_for_new_front => {}
        }
    }
}

/// Runs one registration task per configured nsqlookupd, and follows changes made with `/config`.
async fn register_broker(broker: Arc<Broker>) {
    let mut updates = broker.lookupds().subscribe();
    let (mut tasks, mut running) = (JoinSet::new(), BTreeMap::new());
    loop {
        let addresses = broker.lookupds().addresses();
        for address in &addresses {
            let task =
                || tasks.spawn(registration::run_connection_loop(broker.clone(), address.clone()));
            running.entry(address.clone()).or_insert_with(task);
        }
        let removed = running.extract_if(.., |address, _| !addresses.contains(address));
        removed.for_each(|(_, task)| task.abort());
        while tasks.try_join_next().is_some() {}
        if updates.changed().await.is_err() {
            return;
        }
    }
}
