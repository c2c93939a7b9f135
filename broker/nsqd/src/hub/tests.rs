//! Tests of shards that move between hubs. The clock is paused, so durations are exact.

mod fixture;
mod http_publish;
mod quiescing;

use std::time::Duration;

use nsq_net::Role;
use nsq_peer::{Hello, LinkPurpose};
use nsq_settings::Acks;
use tokio::time::{Instant, sleep, timeout};

use super::*;
use crate::ReplicationEvent;
use fixture::{Client, GateState, MockGate, Network, count_queued, open_shard};

/// Longer than any redial delay or DNS interval of a broker without a link.
const LINK_DELAY: Duration = Duration::from_secs(2);

/// Shorter than any redial delay.
const MAX_PAUSE: Duration = Duration::from_millis(40);

#[tokio::test(start_paused = true)]
async fn handover_and_return_cause_no_error_duplicate_or_pause() {
    let ((network, hubs), directory) =
        (Network::start_hubs(Acks::Hub, Some(0)), Directory::in_memory());
    open_shard(&hubs[0], 0, 1, &directory).await;
    let sidecar = network.start_sidecar();
    sleep(LINK_DELAY).await;
    let mut client = Client::connect(&sidecar).await;
    let publish = async {
        for number in 0..200 {
            let start_time = Instant::now();
            assert_eq!(client.publish(number).await, "OK");
            assert!(start_time.elapsed() < MAX_PAUSE, "{number}: {:?}", start_time.elapsed());
            sleep(Duration::from_millis(20)).await;
        }
    };
    let hand_over = async {
        for (epoch, from, to) in [(2, 0, 1), (3, 1, 0), (4, 0, 1)] {
            sleep(Duration::from_secs(1)).await;
            hubs[from].drain_shard(0).await;
            sleep(Duration::from_millis(25)).await;
            open_shard(&hubs[to], 0, epoch, &directory).await;
        }
    };
    tokio::join!(publish, hand_over);
    // Hub 0 serves it from its local broker, which prefetches from hub 1.
    assert_eq!(Client::connect(hubs[0].host()).await.consume().await, Vec::from_iter(0..200));
}

#[tokio::test(start_paused = true)]
async fn drain_acknowledges_the_writes_that_await_a_commit() {
    let ((network, hubs), directory) =
        (Network::start_hubs(Acks::Hub, None), Directory::in_memory());
    let gate = open_shard(&hubs[0], 0, 1, &directory).await;
    let sidecar = network.start_sidecar();
    sleep(LINK_DELAY).await;
    gate.0.send_replace(GateState::Stalled);
    let (mut remote, mut direct) =
        (Client::connect(&sidecar).await, Client::connect(hubs[0].host()).await);
    let drain = async {
        sleep(Duration::from_millis(100)).await;
        hubs[0].drain_shard(0).await;
    };
    let commit = async {
        sleep(Duration::from_millis(500)).await;
        gate.0.send_replace(GateState::Committing);
    };
    let (remote_response, direct_response, ..) =
        tokio::join!(remote.publish(1), direct.publish(2), drain, commit);
    assert_eq!([remote_response, direct_response], ["OK", "OK"]);
    open_shard(&hubs[1], 0, 2, &directory).await;
    sleep(LINK_DELAY).await;
    assert_eq!([count_queued(&sidecar), count_queued(hubs[1].host())], [0, 2]);
}

#[tokio::test(start_paused = true)]
async fn later_epoch_takes_the_stream_from_a_leader_that_stays_linked() {
    let (network, hubs) = Network::start_hubs(Acks::Hub, Some(0));
    let gate = open_shard(&hubs[0], 0, 1, &Directory::in_memory()).await;
    let sidecar = network.start_sidecar();
    sleep(LINK_DELAY).await;
    gate.0.send_replace(GateState::Stalled);
    let (mut client, directory) = (Client::connect(&sidecar).await, Directory::in_memory());
    let promote = async {
        sleep(Duration::from_millis(100)).await;
        open_shard(&hubs[1], 0, 2, &directory).await;
        Instant::now()
    };
    let (response, promotion_time) = tokio::join!(client.publish(0), promote);
    assert_eq!(response, "OK");
    assert!(promotion_time.elapsed() < MAX_PAUSE);
    // Meanwhile the sidecar redials the previous leader many times.
    for number in 1..10 {
        sleep(Duration::from_secs(1)).await;
        assert_eq!(client.publish(number).await, "OK");
    }
    assert_eq!(hubs.map(|hub| count_queued(hub.host())), [1, 10]);
}

#[tokio::test(start_paused = true)]
async fn shard_without_quorum_rejects_handoffs_at_once() {
    let (network, hubs) = Network::start_hubs(Acks::Hub, None);
    let gate = open_shard(&hubs[0], 0, 1, &Directory::in_memory()).await;
    gate.0.send_replace(GateState::NoQuorum);
    open_shard(&hubs[1], 1, 1, &Directory::in_memory()).await;
    let sidecar = network.start_sidecar();
    sleep(LINK_DELAY).await;
    let (mut client, start_time) = (Client::connect(&sidecar).await, Instant::now());
    for number in 0..50 {
        assert_eq!(client.publish(number).await, "OK");
    }
    assert!(start_time.elapsed() < MAX_PAUSE);
    assert_eq!(hubs.map(|hub| count_queued(hub.host())), [0, 50]);
}

#[tokio::test(start_paused = true)]
async fn shard_with_a_foreign_leader_gets_only_what_the_others_do_not_accept() {
    let (network, [_, hub]) = Network::start_hubs(Acks::Hub, None);
    open_shard(&hub, 0, 1, &Directory::in_memory()).await;
    let gate = open_shard(&hub, 1, 1, &Directory::in_memory()).await;
    let sidecar = network.start_sidecar();
    // A topic learns of its links only after it has opened.
    sidecar.local().catalog().get_or_create_topic("t").unwrap();
    let mut client = Client::connect(&sidecar).await;
    for (state, expected) in [
        (GateState::Committing, [0, 50]),
        (GateState::NoQuorum, [50, 50]),
        (GateState::Committing, [50, 100]),
    ] {
        gate.0.send_replace(state);
        sleep(LINK_DELAY).await;
        let start_time = Instant::now();
        for number in 0..50 {
            assert_eq!(client.publish(number).await, "OK");
        }
        assert_eq!(start_time.elapsed(), Duration::ZERO);
        let count_stored = |shard| hub.host().get_shard(shard).unwrap().topics().count_unfinished();
        assert_eq!([0, 1].map(count_stored), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn terminating_sidecar_uses_an_unreplicated_store_that_forwards_in_order() {
    for home in [None, Some(0)] {
        let (network, hubs) = Network::start_hubs(Acks::Local, home);
        let gate = open_shard(&hubs[0], 0, 1, &Directory::in_memory()).await;
        gate.0.send_replace(GateState::NoQuorum);
        let sidecar = network.start_sidecar();
        sleep(LINK_DELAY).await;
        let mut client = Client::connect(&sidecar).await;
        for number in 0..50 {
            assert_eq!(client.publish(number).await, "OK");
        }
        let start_time = Instant::now();
        sidecar.shut_down().await.unwrap();
        assert!(start_time.elapsed() < Duration::from_secs(2), "SIGKILL may come after 2 s");
        let count_stored = |hub: &Arc<Hub>| hub.host().local().topics().count_unfinished();
        assert_eq!(hubs.iter().map(count_stored).sum::<u64>(), 50);

        gate.0.send_replace(GateState::Committing);
        assert_eq!(Client::connect(hubs[0].host()).await.consume().await, Vec::from_iter(0..50));
    }
}

#[tokio::test(start_paused = true)]
async fn acknowledgement_of_an_unreplicated_store_completes_no_publish() {
    let (network, hubs) = Network::start_hubs(Acks::Hub, None);
    let gate = open_shard(&hubs[0], 0, 1, &Directory::in_memory()).await;
    gate.0.send_replace(GateState::NoQuorum);
    let sidecar = network.start_sidecar();
    sleep(LINK_DELAY).await;
    let mut client = Client::connect(&sidecar).await;
    let shut_down = async {
        sleep(Duration::from_millis(100)).await;
        sidecar.shut_down().await
    };
    let (response, result) = tokio::join!(client.publish(0), shut_down);
    assert!(response.starts_with("E_PUB_FAILED"), "{response}");
    assert!(result.is_ok());
}

#[tokio::test(start_paused = true)]
async fn close_releases_the_broker_its_clients_and_its_quota() {
    let (network, hubs) = Network::start_hubs(Acks::Hub, None);
    let gate = Arc::downgrade(&open_shard(&hubs[0], 0, 1, &Directory::in_memory()).await);
    let _sidecar = network.start_sidecar();
    let mut client = Client::connect(hubs[0].host()).await;
    assert_eq!(client.publish(0).await, "OK");
    sleep(LINK_DELAY).await;
    assert!(hubs[0].disk_quota().used() > 0);

    hubs[0].close_shard(0);
    assert_eq!(hubs[0].disk_quota().used(), 0);
    assert_eq!(client.read_frame().await.unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
    assert!(gate.upgrade().is_none(), "the broker, its registry and its tasks all hold the gate");
}

#[tokio::test(start_paused = true)]
async fn statistics_and_reports_cover_every_broker() {
    let (_, [hub, _]) = Network::start_hubs(Acks::Hub, Some(1));
    let mut early_client = Client::connect(hub.host()).await;
    for shard in [0, 1] {
        open_shard(&hub, shard, 1, &Directory::in_memory()).await;
    }
    sleep(LINK_DELAY).await;
    assert_eq!(early_client.publish(0).await, "OK");
    assert_eq!(Client::connect(hub.host()).await.publish(1).await, "OK");
    sleep(LINK_DELAY).await;
    let get_counts = || {
        let topic = hub.host().iter_topic_stats(None, false).next().unwrap();
        (topic.stats.published, topic.cluster_published_count, topic.stats.received)
    };
    assert_eq!((get_counts(), count_queued(hub.host())), ((2, 2, 2), 2));
    let report = hub.host().create_report();
    let brokers = report.iter_brokers().map(|broker| (broker.shard, broker.unfinished));
    assert_eq!(Vec::from_iter(brokers), [(Some(0), 0), (None, 0), (Some(1), 2)]);

    hub.drain_shard(1).await;
    assert_eq!((get_counts(), count_queued(hub.host())), ((2, 2, 2), 0), "no counter decreases");
}

#[tokio::test(start_paused = true)]
async fn shard_with_a_corrupt_catalog_inherits_that_of_the_hub() {
    let ((_, [hub, _]), directory) = (Network::start_hubs(Acks::Hub, None), Directory::in_memory());
    directory.create().and_then(|()| directory.replace("catalog.json", b"{")).unwrap();
    open_shard(&hub, 0, 1, &directory).await;
    assert!(hub.front().catalog().get_or_open_topic("t").unwrap().has_channel("c"));
}

#[tokio::test(start_paused = true)]
async fn shard_opens_while_a_revision_is_being_applied_and_then_gets_it() {
    let (_, [hub, _]) = Network::start_hubs(Acks::Hub, None);
    let mut state = (*hub.host().find_desired_state().unwrap()).clone();
    let topic = state.topics["t"].clone();
    state.topics.extend((0..200).map(|index| (format!("t{index}"), topic.clone())));
    state.revision = 2;
    let mut revision = std::pin::pin!(hub.host().apply_desired_state(Arc::new(state)));
    assert!(futures::FutureExt::now_or_never(revision.as_mut()).is_none());

    open_shard(&hub, 0, 1, &Directory::in_memory()).await;
    assert_eq!(hub.host().create_report().revision, 1);
    revision.await;
    sleep(LINK_DELAY).await;
    assert_eq!(hub.host().create_report().revision, 2);
}

#[tokio::test(start_paused = true)]
async fn opening_shard_removes_a_declaration_that_its_hub_has_never_had() {
    let ((_, [hub, _]), directory) = (Network::start_hubs(Acks::Hub, None), Directory::in_memory());
    let mut state = (*hub.host().find_desired_state().unwrap()).clone();
    let topics = serde_json::json!({ "old": { "settings": { "deletionPolicy": "Delete" } } });
    let mut stored = Catalog::default();
    stored.apply_desired_state(&nsq_catalog::DesiredState {
        topics: serde_json::from_value(topics).unwrap(),
        ..state.clone()
    });
    let json = nsq_log::add_json_checksum(&serde_json::to_vec(&stored.to_snapshot()).unwrap());
    directory.create().and_then(|()| directory.replace("catalog.json", &json)).unwrap();
    state.revision = 2;
    hub.host().apply_desired_state(Arc::new(state)).await;

    open_shard(&hub, 0, 1, &directory).await;
    assert_eq!(hub.front().catalog().list_topic_names(), ["t"]);
}

/// Sends `hello` to `hub` as a peer with `role`, and returns whether the link is open 3 s later.
async fn is_link_served(hub: &Hub, hello: serde_json::Value, role: Role) -> bool {
    let (client_stream, server_stream) = tokio::io::duplex(1 << 16);
    let hello: Hello = serde_json::from_value(hello).unwrap();
    let (_client_link, server_link) = tokio::try_join!(
        Link::exchange_hello(client_stream, &hello),
        Link::handshake(server_stream, "hub")
    )
    .unwrap();
    let session = peer::serve_link(hub.host().clone(), server_link, role);
    timeout(Duration::from_secs(3), session).await.is_err()
}

#[tokio::test(start_paused = true)]
async fn released_peer_is_served_only_while_the_hub_leads_its_own_shard() {
    let (_, [hub, _]) = Network::start_hubs(Acks::Hub, None);
    let hello = serde_json::json!({ "version": 2, "newest": 2, "name": "pod" });
    open_shard(&hub, 1, 1, &Directory::in_memory()).await;
    assert!(!is_link_served(&hub, hello.clone(), Role::Sidecar).await);
    open_shard(&hub, 0, 1, &Directory::in_memory()).await;
    assert!(is_link_served(&hub, hello, Role::Sidecar).await);
}

#[tokio::test(start_paused = true)]
async fn replication_link_reaches_only_the_requested_hub_and_only_from_a_hub() {
    let (_, hubs) = Network::start_hubs(Acks::Hub, None);
    let receive_event =
        |ordinal: usize| timeout(LINK_DELAY, hubs[ordinal].replication().receive_event());
    sleep(LINK_DELAY).await;
    hubs[0].connect(1).await.unwrap().send(&"request").await.unwrap();
    let Ok(ReplicationEvent::Link { hub: 0, mut link }) = receive_event(1).await else {
        panic!("expected a link from hub 0");
    };
    assert_eq!(link.receive::<String>().await.unwrap(), "request");
    assert!(hubs[0].connect(2).await.is_err());

    let hello = serde_json::json!(Hello::with_purpose("hub-0", LinkPurpose::Replication(1), None));
    assert!(!is_link_served(&hubs[1], hello, Role::Sidecar).await);
    assert!(receive_event(0).await.is_err() && receive_event(1).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn shard_has_no_history_while_another_shard_may_have_started() {
    let (_, hubs) = Network::start_hubs(Acks::Hub, None);
    let gate = Arc::new(MockGate(tokio::sync::watch::Sender::new(GateState::Committing)));
    hubs[0].open_shard(0, 1, Directory::in_memory(), gate).await.unwrap();
    for (started_shards, expected) in [(vec![0, 1], false), (vec![0], true)] {
        sleep(LINK_DELAY).await;
        assert!(!hubs[0].front().catalog().read(Catalog::has_history));
        hubs[0].replication().set_started_shards(started_shards.into_iter().collect());
        sleep(LINK_DELAY).await;
        assert_eq!(hubs[0].front().catalog().read(Catalog::has_history), expected);
    }
}
