//! What a hub does for discovery's gateway and Events.

use nsq_auth::Principal;
use nsq_broker_tests::{Cluster, wait_for};
use nsq_link::{Link, connect_tls};
use nsq_net::Role;
use nsq_peer::{Hello, LinkPurpose, TunnelStart};
use nsq_settings::Acks;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::*;

#[test]
fn hub_reports_each_executed_admin_request_to_discovery() {
    let cluster = Cluster::start(create_nsqd(), 1, "t", &["c"], Acks::Hub);
    let http = cluster.hubs[0].http();
    http.post("/pub?topic=t", "a").assert_ok();
    assert_eq!(http.post("/channel/pause?topic=t&channel=absent", "").status, 404);
    http.post("/channel/empty?topic=t&channel=c", "").assert_ok();
    http.post("/topic/pause?topic=t", "").assert_ok();
    let records = wait_for("two records", || {
        Some(cluster.discovery.get_audit_records()).filter(|records| records.len() >= 2)
    });
    let summaries =
        records.iter().map(|record| json!([record.operation, record.channel, record.actor]));
    let actor = "an administrator on loopback";
    assert_eq!(
        Vec::from_iter(summaries),
        [json!(["empty", "c", actor]), json!(["pause", null, actor])]
    );
}

/// Publishes to `t` as a user of `namespace`, over a tunnel with the certificate of `role`.
/// Returns the response.
#[tokio::main(flavor = "current_thread")]
async fn publish_through_tunnel(
    cluster: &Cluster,
    role: Role,
    namespace: &str,
) -> std::io::Result<String> {
    let hub_address = cluster.hubs[0].address("LINK");
    let stream = connect_tls(hub_address, Role::Hub, &cluster.load_credentials(role)).await?;
    let client_address = stream.get_ref().0.local_addr()?;
    let hello = Hello::with_purpose("gateway", LinkPurpose::Tunnel, None);
    let mut link = Link::exchange_hello(stream, &hello).await?;
    let principal =
        Principal::NamespaceAdministrator { namespace: namespace.to_owned(), user: None };
    link.send(&TunnelStart { principal, client_address, hub_address }).await?;
    link.receive::<()>().await?;
    let (mut stream, _) = link.into_parts();
    stream.write_all(b"  V2PUB t\n\0\0\0\x01a").await?;
    stream.flush().await?;
    let mut frame = vec![0; stream.read_u32().await? as usize];
    stream.read_exact(&mut frame).await?;
    Ok(String::from_utf8_lossy(&frame[4..]).into_owned())
}

#[test]
fn tunnel_has_only_its_principals_rights_and_requires_discoverys_certificate() {
    let topic = json!({ "settings": {}, "rights": { "owner": "shop", "publishers": [] } });
    let cluster =
        Cluster::start_with_topic(create_nsqd(), 1, "t", serde_json::from_value(topic).unwrap());
    assert_eq!(publish_through_tunnel(&cluster, Role::Discovery, "shop").unwrap(), "OK");
    let response = publish_through_tunnel(&cluster, Role::Discovery, "finance").unwrap();
    assert!(
        response.contains("the namespace finance may not publish to the topic t"),
        "{response}"
    );
    publish_through_tunnel(&cluster, Role::Sidecar, "shop").unwrap_err();
}
