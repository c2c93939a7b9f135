//! Simulated sidecars, which discovery dials at the test cluster's spare addresses. Each has three
//! topics of four channels, reports new statistics every second, and always reports the latest
//! revision.

use std::net::Ipv4Addr;
use std::{fs, io};

use base64::prelude::*;
use nsq_cluster_tests::Scenario;
use nsq_link::{HEARTBEAT_INTERVAL, SecureLink};
use nsq_net::Credentials;
use nsq_peer::{ChannelReport, FromBroker, Report, TopicReport};
use nsq_protocol::LINK_PORT;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::TcpStream;
use tokio::runtime::{Builder, Runtime};

const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 244, 128, 1);
/// Matches the EndpointSlices that Kubernetes creates.
const ENDPOINTS_PER_SLICE: usize = 100;

/// The simulated sidecars, which stop on drop.
pub struct SimulatedSidecars {
    _runtime: Runtime,
    _credentials: TempDir,
}

impl SimulatedSidecars {
    /// Starts `count` sidecars and adds them to the cluster's EndpointSlices.
    pub fn start(scenario: &Scenario, count: usize) -> Self {
        let directory = tempfile::tempdir().unwrap();
        for (name, data) in scenario.get("secret/main-sidecars")["data"].as_object().unwrap() {
            let data = BASE64_STANDARD.decode(data.as_str().unwrap()).unwrap();
            fs::write(directory.path().join(name), data).unwrap();
        }
        let credentials = Credentials::open(directory.path()).unwrap();
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        runtime.spawn(async move {
            let listener = nsq_net::listen((Ipv4Addr::UNSPECIFIED, LINK_PORT).into()).unwrap();
            loop {
                let (socket, addresses) = nsq_net::accept(&listener).await;
                tokio::spawn(run_report_loop(
                    socket,
                    format_pod_name(addresses.local.ip()),
                    credentials.clone(),
                ));
            }
        });

        let build_address = |number| Ipv4Addr::from_bits(FIRST_ADDRESS.to_bits() + number as u32);
        let addresses: Vec<_> = (0..count).map(build_address).collect();
        super::create(scenario, addresses.chunks(ENDPOINTS_PER_SLICE).map(build_endpoint_slice));
        Self { _runtime: runtime, _credentials: directory }
    }
}

fn format_pod_name(address: impl ToString) -> String {
    format!("simulated-{}", address.to_string().replace('.', "-"))
}

fn build_endpoint_slice(addresses: &[Ipv4Addr]) -> Value {
    let build_endpoint = |address| {
        let pod = json!({ "kind": "Pod", "name": format_pod_name(address) });
        json!({ "addresses": [address], "targetRef": pod })
    };
    json!({
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {
            "name": format_pod_name(addresses[0]),
            "labels": { "kubernetes.io/service-name": "main-sidecars" },
        },
        "addressType": "IPv4",
        "ports": [{ "name": "tcp-nsq-link", "port": LINK_PORT }],
        "endpoints": addresses.iter().map(build_endpoint).collect::<Value>(),
    })
}

async fn run_report_loop(
    socket: TcpStream,
    name: String,
    credentials: Credentials,
) -> io::Result<()> {
    let (mut link, _) = SecureLink::accept(socket, &credentials, &name).await?;
    let build_topic = |topic: &str| {
        let build_channel =
            |index| ChannelReport { name: format!("channel-{index}"), ..Default::default() };
        let channels = (0..4).map(build_channel).collect();
        TopicReport { name: topic.to_owned(), channels, ..Default::default() }
    };
    let mut report = Report {
        name,
        tcp_port: 4150,
        http_port: 4151,
        revision: u64::MAX,
        topics: ["orders", "clicks", "mail"].map(build_topic).into(),
        ..Report::default()
    };
    let mut heartbeat = tokio::time::interval(HEARTBEAT_INTERVAL);
    loop {
        tokio::select! {
            _ = heartbeat.tick() => {
                report.unfinished += 1;
                link.send(&FromBroker::Report(report.clone())).await?;
            }
            received = link.receive::<serde::de::IgnoredAny>() => drop(received?),
        }
    }
}
