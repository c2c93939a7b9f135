use axum::body::{Body, to_bytes};
use axum::extract::Request;
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use nsq_catalog::DesiredState;
use nsq_net::SocketAddrs;

use super::*;
use crate::cluster_state::fixtures::{create_hub_report, create_record, create_state};

/// Sends `line` for a user of `namespace`, from loopback, which must grant nothing. No hub is
/// reachable, so an authorized change fails with 503.
///
/// The topic `orders` belongs to `shop`, and its channel `audit` to `finance`.
async fn send_request(namespace: &str, is_editor: bool, line: &str) -> (u16, String) {
    let consumers =
        json!([{ "namespace": "shop" }, { "namespace": "finance", "serviceAccount": "audit" }]);
    let orders = json!({
        "settings": {},
        "channels": { "billing": {}, "audit": {} },
        "rights": { "owner": "shop", "publishers": [], "consumers": consumers },
        "channelOwners": { "audit": "finance" },
    });
    let ledger = json!({ "settings": {}, "rights": { "owner": "finance", "consumers": [] } });
    let state =
        json!({ "revision": 8, "hubs": 1, "topics": { "orders": orders, "ledger": ledger } });
    let state: DesiredState = serde_json::from_value(state).unwrap();
    let registry = Arc::new(BrokerRegistry::new(create_state([]), None));
    registry.update_from_kubernetes(&Arc::new(state), &Default::default(), Vec::new());
    call_gateway(registry, namespace, is_editor, line).await
}

async fn call_gateway(
    registry: Arc<BrokerRegistry>,
    namespace: &str,
    is_editor: bool,
    line: &str,
) -> (u16, String) {
    let namespaces = ["shop", "finance"].map(str::to_owned).into();
    let membership = watch::channel(Membership { namespaces, ..Membership::default() }).1;
    let (events, _records) = EventSender::create_queue("discovery".to_owned());

    let principal =
        Principal::NamespaceAdministrator { namespace: namespace.to_owned(), user: None };
    let router = GatewayApi::new(registry, membership, events)
        .create_router(Caller { principal, is_editor });
    let (method, uri) = line.split_once(' ').unwrap();
    let request = Request::builder().method(method).uri(uri).extension(SocketAddrs::LOOPBACK);
    let response =
        TowerToHyperService::new(router).call(request.body(Body::empty()).unwrap()).await.unwrap();
    let status = response.status().as_u16();
    let body = to_bytes(response.into_body(), usize::MAX).await.unwrap();
    (status, String::from_utf8(body.into()).unwrap())
}

#[tokio::test]
async fn only_the_editors_of_the_owner_may_administer() {
    for (owner, line) in [
        ("shop", "POST /topic/pause?topic=orders"),
        ("shop", "POST /topic/empty?topic=orders&channel=audit"),
        ("shop", "POST /channel/delete?topic=orders&channel=billing"),
        ("shop", "POST /channel/redrive?topic=orders&channel=billing"),
        ("shop", "GET /messages?topic=orders"),
        ("shop", "POST /messages/enqueue?topic=orders&channel=billing"),
        ("none", "POST /messages/enqueue?topic=orders&channel=audit"),
        ("finance", "POST /channel/empty?topic=orders&channel=audit"),
        ("finance", "POST /channel/rewind?topic=orders&channel=audit&to=Beginning"),
        ("finance", "GET /messages?topic=orders&channel=audit"),
        ("shop", "POST /messages/delete?topic=orders&channel=billing&state=waiting"),
        ("finance", "POST /messages/delete?topic=ledger&state=waiting"),
        ("finance", "POST /topic/delete?topic=ledger"),
        ("none", "POST /messages/delete?topic=orders&state=waiting"),
        ("none", "POST /messages/retry?topic=orders&state=deferred"),
        ("none", "POST /topic/delete?topic=orders"),
        ("none", "POST /topic/empty?topic=undeclared"),
        ("none", "POST /shard/promote?shard=0&hub=1&version=1"),
    ] {
        for namespace in ["shop", "finance"] {
            for is_editor in [false, true] {
                let expected = if is_editor && namespace == owner { 503 } else { 403 };
                let (status, body) = send_request(namespace, is_editor, line).await;
                assert_eq!(status, expected, "{line} in {namespace}, {is_editor}: {body}");
            }
        }
    }
}

#[tokio::test]
async fn viewer_sees_only_topics_in_which_the_namespace_owns_something() {
    assert_eq!(send_request("shop", false, "GET /topics").await.1, r#"{"topics":["orders"]}"#);
    let expected = r#"{"topics":["ledger","orders"]}"#;
    assert_eq!(send_request("finance", false, "GET /topics").await.1, expected);
    assert_eq!(send_request("shop", false, "GET /stats?topic=ledger").await.0, 403);
    let (status, body) = send_request("shop", false, "GET /stats").await;
    assert!(
        status == 200 && body.contains("main-hub-0.shop:4151: discovery has no link"),
        "{body}"
    );
}

#[tokio::test]
async fn findings_of_a_foreign_topic_are_denied() {
    for is_editor in [false, true] {
        assert_eq!(send_request("shop", is_editor, "GET /findings?topic=ledger").await.0, 403);
        let (status, body) = send_request("finance", is_editor, "GET /findings?topic=ledger").await;
        assert!(status == 200 && body.contains("BrokerUnreachable"), "{body}");
    }
}

#[tokio::test]
async fn can_i_explains_the_decision_for_the_caller_or_a_service_account() {
    for (query, expected) in [
        (
            "publish&topic=orders",
            "true,\"reason\":\"an administrator of the namespace shop may publish",
        ),
        ("administer&topic=orders&channel=audit", "its Channel is in the namespace finance"),
        (
            "publish&topic=orders&namespace=shop&service_account=web",
            "not in spec.access.publishers",
        ),
        ("subscribe&topic=orders&namespace=finance&service_account=audit", "\"allowed\":true"),
        ("subscribe&topic=orders&namespace=other&service_account=a", "not in spec.members"),
        (
            "subscribe&topic=ledger&namespace=finance&service_account=a",
            "only a topic's owner may ask",
        ),
    ] {
        let (_, body) = send_request("shop", true, &format!("GET /can-i?action={query}")).await;
        assert!(body.contains(expected), "{query}: {body}");
    }
}

#[tokio::test]
async fn errors_of_a_hub_reach_no_tenant() {
    let mut hub = create_hub_report(0, &[(0, 0)], &[(0, &create_record(1, &[0]))]);
    hub.disk_error = Some("cannot write to topic ledger".to_owned());
    hub.replicas[0].error = Some("topics/ledger/0000000001.log: no space".to_owned());
    let registry = Arc::new(BrokerRegistry::new(create_state([hub]), None));
    for (line, expected) in [("GET /shards", "an error that"), ("GET /findings", "ReplicaFailed")] {
        for is_editor in [false, true] {
            let (_, body) = call_gateway(registry.clone(), "finance", is_editor, line).await;
            assert!(body.contains(expected) && !body.contains("ledger"), "{body}");
        }
    }
}
