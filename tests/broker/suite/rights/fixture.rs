//! A cluster with the restricted topic `payments`, and the pods that use it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{IpAddr, Ipv4Addr, TcpStream};

use nsq_auth::{Allowlist, PodIdentity};
use nsq_broker_tests::{Broker, Client, Cluster, Frame, connect_from, wire};
use nsq_net::Role;
use serde_json::{Value, from_value, json};

use crate::support::*;

/// A source address, and the identity that discovery lists for it.
#[derive(Clone, Copy)]
pub struct Pod {
    pub address: IpAddr,
    pub identity: &'static str,
}

pub const CHECKOUT: Pod = Pod::new(1, "payments/checkout");
pub const PAYMENTS_DEFAULT: Pod = Pod::new(2, "payments/default");
pub const BILLING: Pod = Pod::new(3, "finance/billing");
pub const AUDITOR: Pod = Pod::new(4, "audit/default");
pub const SHOP: Pod = Pod::new(5, "shop/web");
/// Discovery does not list it at first.
pub const NEW_POD: Pod = CHECKOUT.with_host(6);

const LISTED_PODS: [Pod; 5] = [CHECKOUT, PAYMENTS_DEFAULT, BILLING, AUDITOR, SHOP];

impl Pod {
    const fn new(host: u8, identity: &'static str) -> Self {
        Self { address: IpAddr::V4(Ipv4Addr::new(127, 0, 1, host)), identity }
    }

    pub const fn with_host(self, host: u8) -> Self {
        Self::new(host, self.identity)
    }

    pub fn parse_identity(self) -> PodIdentity {
        self.identity.parse().unwrap()
    }
}

pub fn create_allowlist(pods: &[Pod]) -> Allowlist {
    let identities = Vec::from_iter(pods.iter().map(|pod| pod.parse_identity()));
    Allowlist {
        allows_all: false,
        namespaces: LISTED_PODS.map(|pod| pod.parse_identity().namespace).into(),
        pods: pods.iter().map(|pod| pod.address).zip(&identities).collect(),
        is_complete: true,
    }
}

/// Starts one hub. Its topics have `acks: Hub`.
pub fn start_cluster() -> Cluster {
    start_hubs(1)
}

/// Like [`start_cluster`], with `hub_count` hubs and no replication.
pub fn start_hubs(hub_count: u32) -> Cluster {
    let billing = json!({ "namespace": "finance", "serviceAccount": "billing" });
    let payments = json!({
        "settings": { "acks": "Hub" },
        "channels": { "billing": {} },
        "channelOwners": { "billing": "finance" },
        "rights": {
            "owner": "payments",
            "publishers": [{ "namespace": "payments", "serviceAccount": "checkout" }],
            "consumers": [billing, { "namespace": "audit" }],
        },
    });
    let dead_letters = json!({
        "rights": { "owner": "finance", "publishers": [], "consumers": [billing] },
    });
    let public =
        json!({ "settings": {}, "channels": { "c": {} }, "rights": { "owner": "messaging" } });
    let nsqd = create_nsqd().with_flag(LONG_DRAIN_TIMEOUT);
    let mut cluster =
        Cluster::start_with_topic(nsqd, hub_count, "payments", from_value(payments).unwrap());
    cluster.edit_desired_state(|state| {
        for (name, topic) in [("payments.billing.dead", dead_letters), ("public", public)] {
            state.topics.insert(name.to_owned(), from_value(topic).unwrap());
        }
    });
    cluster.wait_for_hubs();
    cluster.discovery.set_allowlist(Some(create_allowlist(&LISTED_PODS)));
    cluster.discovery.send_allowlist_to(cluster.hubs[0].address("LINK"), Role::Hub);
    cluster
}

/// Replaces the access lists of `payments`, and waits until the hub has them.
pub fn set_access(cluster: &mut Cluster, publishers: Value, consumers: Value) {
    let rights = json!({ "owner": "payments", "publishers": publishers, "consumers": consumers });
    cluster.edit_desired_state(|state| {
        state.topics.get_mut("payments").unwrap().rights = from_value(rights).unwrap();
    });
    cluster.wait_for_hubs();
}

/// Starts the sidecar of `pod`. Its links come from 127.0.0.1, which discovery lists for it.
pub fn start_unlinked_sidecar(cluster: &Cluster, pod: Pod) -> Broker {
    let own_pod = Pod { address: Ipv4Addr::LOCALHOST.into(), ..pod };
    cluster
        .discovery
        .set_allowlist(Some(create_allowlist(&[&LISTED_PODS[..], &[own_pod]].concat())));
    let sidecar = cluster.start_member_sidecar(&pod.parse_identity());
    cluster.discovery.send_allowlist_to(sidecar.address("LINK"), Role::Sidecar);
    sidecar
}

/// Like [`start_unlinked_sidecar`], but waits until it has the catalog.
pub fn start_sidecar(cluster: &Cluster, pod: Pod) -> Broker {
    let sidecar = start_unlinked_sidecar(cluster, pod);
    cluster.wait_for_desired_state(&sidecar, Role::Sidecar);
    sidecar
}

/// Connects `pod` to the TCP port of `broker`.
pub fn connect(pod: Pod, broker: &Broker) -> Client {
    let mut client = Client::from_socket(connect_from(pod.address, broker.address("TCP")));
    client.send(wire::MAGIC);
    client
}

/// A persistent connection to the HTTP port.
pub struct HttpConnection(BufReader<TcpStream>);

impl HttpConnection {
    pub fn open(pod: Pod, broker: &Broker) -> Self {
        Self(BufReader::new(connect_from(pod.address, broker.address("HTTP"))))
    }

    /// Sends a request with the body `x`, and returns the response's status and body.
    pub fn request(&mut self, method: &str, target: &str) -> (u16, String) {
        let request = format!("{method} {target} HTTP/1.1\r\nContent-Length: 1\r\n\r\nx");
        self.0.get_mut().write_all(request.as_bytes()).unwrap();
        let lines = self.0.by_ref().lines().map(|line| line.unwrap().to_lowercase());
        let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
        let body_len = head.iter().find_map(|line| line.strip_prefix("content-length: "));
        let mut body = vec![0; body_len.unwrap().parse().unwrap()];
        self.0.read_exact(&mut body).unwrap();
        (head[0].split(' ').nth(1).unwrap().parse().unwrap(), String::from_utf8(body).unwrap())
    }
}

/// Asserts that `frame` is `E_UNAUTHORIZED`, and contains each of `expected`.
#[track_caller]
pub fn assert_unauthorized(frame: Frame, expected: &[&str]) {
    let Frame::Error(error) = &frame else { panic!("expected an error, but received {frame:?}") };
    assert_eq!(frame.summary(), "E_UNAUTHORIZED", "{error}");
    assert!(expected.iter().all(|text| error.contains(text)), "{error} lacks one of {expected:?}");
}

/// Asserts that a response has status 403, and contains each of `expected`.
#[track_caller]
pub fn assert_forbidden((status, body): (u16, String), expected: &[&str]) {
    assert_eq!(status, 403, "{body}");
    assert!(expected.iter().all(|text| body.contains(text)), "{body} lacks one of {expected:?}");
}

pub fn count_denials(broker: &Broker, action: &str) -> f64 {
    fetch_metric(broker, "nsq_access_denied_total", &[("action", action)]).unwrap()
}
