//! Registering with nsqlookupd, and fetching a topic's channels from it.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::{Arc, Mutex};

use nsq_broker_tests::mock::{self, HttpServer};
use nsq_broker_tests::{Nsqd, wait_for, wait_until, wire};
use serde_json::{Value, json};

use crate::support::*;

/// A mock nsqlookupd that tracks the registration of one broker.
struct MockLookupd {
    address: SocketAddr,
    broker: Arc<Mutex<Option<Registration>>>,
}

struct Registration {
    peer: SocketAddr,
    socket: TcpStream,
    identity: Value,
    names: BTreeSet<String>,
}

impl MockLookupd {
    /// Starts a mock that reports `channels` as the existing channels of every topic.
    fn start(channels: &'static [&'static str]) -> Self {
        let api = HttpServer::start(None, move |request| {
            assert!(request.starts_with("GET /channels?topic="), "{request}");
            (200, json!({ "channels": channels }).to_string())
        });
        let info = json!({ "broadcast_address": "127.0.0.1", "http_port": api.address.port() });
        let broker = Arc::new(Mutex::new(None));
        let registration = broker.clone();
        let address = mock::serve(move |mut socket| {
            let mut input = BufReader::new(socket.try_clone()?);
            let mut preamble = [0; 13];
            input.read_exact(&mut preamble)?;
            assert_eq!(&preamble, b"  V1IDENTIFY\n");
            let identity = serde_json::from_slice(&wire::read_length_prefixed(&mut input)?)?;
            let (peer, socket_clone, names) =
                (socket.peer_addr()?, socket.try_clone()?, BTreeSet::new());
            *registration.lock().unwrap() =
                Some(Registration { peer, socket: socket_clone, identity, names });
            // A broker that exits with an unread reply resets the connection, which must also
            // remove its registration.
            let result = socket
                .write_all(&wire::encode_length_prefixed(info.to_string().as_bytes()))
                .and_then(|()| {
                    input.lines().try_for_each(|line| {
                        let mut registration = registration.lock().unwrap();
                        let current = registration.as_mut().filter(|broker| broker.peer == peer);
                        match line?.split_once(' ').zip(current) {
                            Some((("REGISTER", name), broker)) => {
                                assert!(broker.names.insert(name.to_owned()))
                            }
                            Some(((command, name), broker)) => {
                                assert!(command == "UNREGISTER" && broker.names.remove(name))
                            }
                            None => {}
                        }
                        socket.write_all(&wire::encode_length_prefixed(b"OK"))
                    })
                });
            registration.lock().unwrap().take_if(|broker| broker.peer == peer);
            result
        });
        Self { address, broker }
    }

    fn add_to_flags(&self, nsqd: Nsqd) -> Nsqd {
        nsqd.with_flag(format!("--lookupd-tcp-address={}", self.address))
    }

    #[track_caller]
    fn wait_for_names(&self, names: &[&str]) {
        wait_until(&format!("{names:?}"), || {
            self.broker.lock().unwrap().as_ref().is_some_and(|broker| broker.names.iter().eq(names))
        });
    }
}

#[test]
fn topics_and_channels_are_registered_while_they_exist() {
    let lookupd = MockLookupd::start(&[]);
    let broker = lookupd.add_to_flags(create_nsqd()).start();
    broker.create_channel("a", "kept");
    publish_each(&broker, "b", &["x"]);
    let consumer = broker.connect().subscribe("a", "tail#ephemeral", 1);
    lookupd.wait_for_names(&["a", "a kept", "a tail#ephemeral", "b"]);
    drop(consumer);
    lookupd.wait_for_names(&["a", "a kept", "b"]);
    broker.post_admin_request("/topic/delete?topic=a");
    lookupd.wait_for_names(&["b"]);
}

#[test]
fn broker_registers_again_after_a_disconnect_or_restart() {
    let lookupd = MockLookupd::start(&[]);
    let mut broker = lookupd.add_to_flags(create_nsqd()).start();
    broker.create_channel("t", "c");
    lookupd.wait_for_names(&["t", "t c"]);
    let dropped = lookupd.broker.lock().unwrap().take().unwrap();
    dropped.socket.shutdown(Shutdown::Both).unwrap();
    lookupd.wait_for_names(&["t", "t c"]);
    broker.terminate();
    wait_until("the registration to be removed", || lookupd.broker.lock().unwrap().is_none());
    broker.restart();
    lookupd.wait_for_names(&["t", "t c"]);
}

#[test]
fn broadcast_flags_set_the_registered_address() {
    let lookupd = MockLookupd::start(&[]);
    let nsqd = create_nsqd()
        .with_flag("--broadcast-address=fd00::1")
        .with_flag("--broadcast-tcp-port=14150");
    let broker = lookupd.add_to_flags(nsqd.with_flag("--topology-zone=north")).start();
    let expected = json!({
        "broadcast_address": "fd00::1", "tcp_port": 14150, "topology_zone": "north",
        "http_port": broker.address("HTTP").port(), "version": "1.3.0",
    });
    let get_identity = || Some(lookupd.broker.lock().unwrap().as_ref()?.identity.clone());
    wait_for_fields(expected, || wait_for("IDENTIFY", get_identity));
}

#[test]
fn channels_known_to_lookupd_receive_the_first_message_of_a_new_topic() {
    let (first, second) =
        (MockLookupd::start(&["a", "tail#ephemeral", "bad name"]), MockLookupd::start(&["b"]));
    let broker = first.add_to_flags(second.add_to_flags(create_nsqd())).start();
    drop(broker.connect().subscribe("subscribed", "a", 0));
    broker.post_admin_request("/topic/create?topic=created");
    broker.http().post("/pub?topic=posted", "first").assert_ok();
    for topic in ["published", "subscribed", "created"] {
        publish_each(&broker, topic, &["first"]);
    }
    for topic in ["published", "subscribed", "created", "posted"] {
        assert_eq!(broker.fetch_topic_stats(topic)["channels"].as_array().unwrap().len(), 2);
        assert_delivers(&broker, topic, "a", &["first"]);
        assert_delivers(&broker, topic, "b", &["first"]);
    }
}

#[test]
fn unresponsive_lookupd_does_not_block_publishes() {
    let unresponsive = mock::serve(|mut socket| socket.read_to_end(&mut Vec::new()).map(drop));
    let lookupd = MockLookupd::start(&["c"]);
    let broker = lookupd
        .add_to_flags(create_nsqd().with_flag(format!("--lookupd-tcp-address={unresponsive}")))
        .start();
    publish_each(&broker, "t", &["x"]);
    lookupd.wait_for_names(&["t", "t c"]);
}

#[test]
fn config_endpoint_replaces_the_lookupd_addresses() {
    let (old, new) = (MockLookupd::start(&[]), MockLookupd::start(&[]));
    let broker = old.add_to_flags(create_nsqd()).start();
    publish_each(&broker, "t", &["x"]);
    old.wait_for_names(&["t"]);
    let put_addresses =
        |body: String| broker.http().request("PUT", "/config/nsqlookupd_tcp_addresses", body);
    assert_eq!(put_addresses(r#"["no port"]"#.into()).status, 400);
    let addresses = json!([new.address]);
    assert_eq!(put_addresses(addresses.to_string()).assert_ok().json(), addresses);
    new.wait_for_names(&["t"]);
    wait_until("the broker to disconnect from the old nsqlookupd", || {
        old.broker.lock().unwrap().is_none()
    });
}
