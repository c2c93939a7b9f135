//! Maintains a client link from a broker to every shard.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use nsq_catalog::{Catalog, parse_ordinal};
use nsq_peer::{LinkPurpose, ShardEpochs};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::connector::{Connector, open_link};
use super::link_set::{REDIAL_DELAY, WarningFilter, maintain_links};
use super::local_link::run_local_links;
use super::run_client_link;
use super::store_link::run_store_link_loop;
use crate::{Broker, Host};

/// The delay after an address led to a hub with this hub's ordinal. That is this hub behind a proxy,
/// or its previous pod, whose address another hub may get later.
const SAME_ORDINAL_REDIAL_DELAY: Duration = Duration::from_secs(60);

/// The intervals between DNS lookups while the broker is linked to no hub, to some, and to all.
const UNLINKED_LOOKUP_INTERVAL: Duration = Duration::from_millis(500);
const PARTLY_LINKED_LOOKUP_INTERVAL: Duration = Duration::from_secs(2);
const FULLY_LINKED_LOOKUP_INTERVAL: Duration = Duration::from_secs(10);

/// Resolves the hubs' addresses, and runs the links of the local broker of `host`. It never returns.
pub async fn run_hub_links(host: Arc<Host>, connector: Arc<dyn Connector>) {
    let broker = host.local();
    tokio::join!(
        run_lookup_loop(broker, &*connector),
        run_store_link_loop(broker, &*connector),
        run_broker_links(host.clone(), broker.clone(), connector.clone()),
    );
}

/// Links `broker` to each shard: in process if `host` leads it, and otherwise at the hub that
/// announces it. It never returns.
pub async fn run_broker_links(host: Arc<Host>, broker: Arc<Broker>, connector: Arc<dyn Connector>) {
    let dialer = Arc::new(Dialer { broker, connector, announcements: watch::Sender::default() });
    let broker = &dialer.broker;
    tokio::join!(
        run_local_links(&host, broker),
        maintain_links(
            broker,
            broker.hub_addresses().subscribe(),
            || dialer.list_hubs(),
            |hub| dialer.clone().run_front_link(hub.0),
        ),
        maintain_links(
            broker,
            dialer.announcements.subscribe(),
            || dialer.list_announced_shards(),
            |shard| dialer.clone().run_shard_link(shard),
        ),
    );
}

async fn run_lookup_loop(broker: &Broker, connector: &dyn Connector) {
    let source = broker.hub_addresses().add_source();
    let mut links = broker.peers().watch_hub_links();
    let mut warnings = WarningFilter::default();
    loop {
        // After a failed lookup, the previous addresses stay in use.
        match connector.resolve().await {
            Ok(addresses) => source.set_addresses(addresses),
            Err(error) => warnings.log_if_changed(format!("cannot resolve --hubs: {error}")),
        }
        let desired_hub_count =
            broker.catalog().read(Catalog::desired_hub_count).unwrap_or(u32::MAX) as usize;
        // Hubs are counted instead of shards, since another hub leads the shard of a missing one.
        let hub_count = broker.hub_addresses().linked_count() + usize::from(broker.node().is_hub());
        let interval = match links.borrow_and_update().len() {
            0 => UNLINKED_LOOKUP_INTERVAL,
            _ if hub_count < desired_hub_count => PARTLY_LINKED_LOOKUP_INTERVAL,
            _ => FULLY_LINKED_LOOKUP_INTERVAL,
        };
        let _ = timeout(interval, links.changed()).await;
        sleep(REDIAL_DELAY).await;
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct HubTarget(SocketAddr);

impl Display for HubTarget {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "the hub at {}", self.0)
    }
}

/// A shard that a hub leads for another hub.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct ShardTarget {
    address: SocketAddr,
    shard: u32,
}

impl Display for ShardTarget {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "shard {} at {}", self.shard, self.address)
    }
}

/// Opens one broker's links to other processes.
struct Dialer {
    broker: Arc<Broker>,
    connector: Arc<dyn Connector>,
    /// The shards that each hub with a front link leads, other than its own and the broker's.
    announcements: watch::Sender<BTreeMap<SocketAddr, Vec<u32>>>,
}

impl Dialer {
    fn list_hubs(&self) -> BTreeSet<HubTarget> {
        let addresses = self.broker.hub_addresses().collect_addresses().into_iter();
        let is_hub = self.broker.node().is_hub();
        addresses
            .filter(|address| !(is_hub && self.connector.is_own_address(*address)))
            .map(HubTarget)
            .collect()
    }

    fn list_announced_shards(&self) -> BTreeSet<ShardTarget> {
        let announcements = self.announcements.borrow();
        let targets = announcements.iter().flat_map(|(&address, shards)| {
            shards.iter().map(move |&shard| ShardTarget { address, shard })
        });
        targets.collect()
    }

    async fn run_front_link(self: Arc<Self>, address: SocketAddr) -> io::Result<()> {
        let broker = &self.broker;
        let link = open_link(broker, &*self.connector, address, LinkPurpose::Front).await?;
        let ordinal = parse_ordinal(link.peer_name());
        if ordinal.is_some() && ordinal == broker.node().hub_ordinal() {
            drop(link);
            sleep(SAME_ORDINAL_REDIAL_DELAY).await;
            return Err(io::Error::other("it has this hub's ordinal"));
        }
        // Only the local broker's task is never aborted, and so always resets the ordinal.
        let record_ordinal = |ordinal| {
            if broker.leadership().is_none() {
                broker.hub_addresses().set_ordinal(address, ordinal);
            }
        };
        let record_shards = |epochs: ShardEpochs| {
            let shards = Vec::from_iter(epochs.into_keys().filter(|shard| {
                Some(*shard) != ordinal && Some(*shard) != broker.node().ordinal()
            }));
            self.announcements.send_if_modified(|announcements| {
                announcements.insert(address, shards.clone()).unwrap_or_default() != shards
            });
        };
        record_ordinal(ordinal);
        let result =
            run_client_link(broker.clone(), link, LinkPurpose::Front, &record_shards).await;
        record_ordinal(None);
        self.announcements.send_modify(|announcements| _ = announcements.remove(&address));
        result
    }

    async fn run_shard_link(self: Arc<Self>, target: ShardTarget) -> io::Result<()> {
        let purpose = LinkPurpose::Shard(target.shard);
        let link = open_link(&self.broker, &*self.connector, target.address, purpose).await?;
        run_client_link(self.broker.clone(), link, purpose, &drop).await
    }
}
