//! Opens and accepts the links between the replication drivers of two hubs.

use std::io::{self, ErrorKind};

use futures::future::select_ok;
use nsq_catalog::parse_ordinal;
use nsq_link::Link;
use nsq_net::Role;
use nsq_peer::{LinkPurpose, REPLICATION_VERSION};

use super::connector::{Connector, open_link};
use super::create_protocol_error;
use crate::listener::{Duplex, Stream};
use crate::services::ReplicationEvent;
use crate::{Broker, Host};

/// Dials every address that may belong to the hub `ordinal`, and returns the first link to it.
pub async fn connect_to_driver(
    broker: &Broker,
    connector: &dyn Connector,
    ordinal: u32,
) -> io::Result<Link<Stream>> {
    let mut changes = broker.hub_addresses().subscribe();
    let link = loop {
        let candidates = broker.hub_addresses().collect_candidates(ordinal);
        let addresses = candidates.iter().filter(|address| !connector.is_own_address(**address));
        let attempts = Vec::from_iter(addresses.map(|&address| {
            Box::pin(async move {
                let purpose = LinkPurpose::Replication(ordinal);
                let link = open_link(broker, connector, address, purpose).await?;
                if parse_ordinal(link.peer_name()) == Some(ordinal) {
                    return Ok(link);
                }
                Err(io::Error::other(format!("{address} belongs to {:?}", link.peer_name())))
            })
        }));
        if attempts.is_empty() {
            let cause = format!("neither --hubs nor discovery has an address of hub {ordinal}");
            return Err(io::Error::new(ErrorKind::NotFound, cause));
        }
        // The address of a deleted pod may not respond, and must not delay that of its successor.
        let wait_for_new_candidate = async {
            while changes.changed().await.is_ok()
                && broker.hub_addresses().collect_candidates(ordinal).is_subset(&candidates)
            {
            }
        };
        tokio::select! {
            biased;
            result = select_ok(attempts) => break result?.0,
            () = wait_for_new_candidate => {}
        }
    };
    if link.version() < REPLICATION_VERSION {
        let cause = format!("hub {ordinal} runs a release without replication");
        return Err(io::Error::new(ErrorKind::Unsupported, cause));
    }
    Ok(link)
}

/// Passes an incoming link to the replication driver, if it is from a hub and for this one.
pub fn pass_to_driver<S: Duplex + 'static>(
    host: &Host,
    link: Link<S>,
    peer_role: Role,
) -> io::Result<()> {
    let hub = (parse_ordinal(link.peer_name()).filter(|_| peer_role == Role::Hub))
        .ok_or_else(|| create_protocol_error("only a hub may open a replication link"))?;
    let own_purpose = host.shared().node.hub_ordinal().map(LinkPurpose::Replication);
    let port = (host.replication().filter(|_| own_purpose == Some(link.purpose())))
        .ok_or_else(|| io::Error::other("the replication link is for another hub"))?;
    let link = Box::new(link.map_stream(|stream| Box::new(stream) as Stream));
    port.send_event(ReplicationEvent::Link { hub, link });
    Ok(())
}
