use super::*;
use crate::services::fixture::Fixture;

fn connect_hub(peers: &Arc<PeerSet>, ordinal: u32, channels: &[CatalogKey]) -> HubRegistration {
    let mut registration = peers.register_shard(ordinal, 1).unwrap().0;
    let channels = channels.iter().cloned().collect();
    registration.apply_catalog_update(CatalogUpdate::default(), Some(channels));
    registration
}

#[tokio::test]
async fn link_counts_from_its_first_catalog_until_it_is_dropped() {
    let Fixture { peers, .. } = Fixture::new("--role=sidecar");
    let mut registration = peers.register_shard(0, 1).unwrap().0;
    assert_eq!(peers.hub_link_count(), 0);
    registration.apply_catalog_update(CatalogUpdate::default(), None);
    assert_eq!(peers.hub_link_count(), 1);
    drop(registration);
    assert_eq!(peers.hub_link_count(), 0);
}

#[tokio::test]
async fn advertised_channel_is_removed_with_the_last_link_that_advertises_it() {
    let Fixture { peers, catalog, .. } = Fixture::new("--role=sidecar");
    let keys = [CatalogKey::for_channel("t", "c#ephemeral")];
    let registrations = [0, 1].map(|ordinal| connect_hub(&peers, ordinal, &keys));
    for registration in registrations {
        assert!(catalog.read(|catalog| catalog.contains(&keys[0])));
        drop(registration);
    }
    assert!(!catalog.read(|catalog| catalog.contains(&keys[0])));
}

#[tokio::test]
async fn fallback_hubs_exclude_this_broker() {
    let Fixture { peers, .. } = Fixture::new("--role=hub --name=main-0");
    let _own_link = connect_hub(&peers, 0, &[]);
    assert_eq!(peers.find_fallback_hubs(), None);
    let _other_links = [2, 3, 1].map(|ordinal| connect_hub(&peers, ordinal, &[]));
    assert_eq!(peers.find_fallback_hubs(), Some(FallbackHubs { lowest: 1, highest: 3 }));
}

#[tokio::test]
async fn link_is_superseded_by_a_later_epoch_or_by_the_end_of_a_newer_link() {
    let Fixture { peers, .. } = Fixture::new("--role=sidecar");
    let is_superseded = |signal: &mut SupersededSignal| {
        signal.try_recv() == Err(oneshot::error::TryRecvError::Closed)
    };
    let [mut stale, mut older, newer] =
        [1, 2, 2].map(|epoch| peers.register_shard(0, epoch).unwrap());
    assert_eq!([is_superseded(&mut stale.1), is_superseded(&mut older.1)], [true, false]);
    assert!(peers.register_shard(0, 1).is_err());
    drop(newer);
    assert!(is_superseded(&mut older.1));
    assert!(peers.register_shard(0, 1).is_ok(), "a shard whose record was lost starts again");
}
