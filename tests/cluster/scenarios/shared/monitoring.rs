//! Checks the dashboards, alerts, KEDA queries and admin UI against known traffic.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::ops::RangeInclusive;
use std::process::{Command, Stdio};
use std::time::Duration;

use nsq_broker_tests::{Client, HttpClient};
use nsq_cluster_tests::{
    DISCOVERY_SELECTOR, HUB_SELECTOR, Prometheus, Scenario, get_repository_path, wait_for,
    wait_until,
};
use serde_json::{Value, json};

const PUBLISHED_COUNT: f64 = 600.0;
const DEAD_LETTER_COUNT: f64 = 5.0;

/// Replaces `$__rate_interval`. It spans the whole test, so a rate multiplied by it is a count.
const WINDOW_SECONDS: f64 = 3600.0;

/// `billing` finishes every message, `audit` has no consumer, and `refunds` dead-letters a few.
#[test]
#[ignore = "needs a cluster"]
fn dashboards_alerts_keda_and_ui_match_the_published_traffic() {
    let scenario = Scenario::new().start("{}", &["billing", "audit"]);
    scenario.apply_resource("Channel", "refunds", "{topic: orders, deadLetter: {maxAttempts: 1}}");
    scenario.wait_until_ready();
    let prometheus = Prometheus::start(&scenario);
    let wait_for_series = |query: &str, count| {
        wait_until(&format!("{query} has {count} series"), || {
            prometheus.query(query).len() == count
        })
    };
    // A counter must be scraped once before it grows, or `rate` misses the increase.
    wait_for_series(r#"nsq_channel_depth{channel="refunds"}"#, 2);
    wait_for_series("nsq_operator_leader", 2);
    scenario.verifier.pause_producers();
    scenario.deploy_producers(1, "--count 400 --interval 10ms --keep-running");
    wait_for_series(r#"nsq_channel_depth{channel="refunds"}"#, 3);
    let consumer = scenario.start_consumer("billing", "");
    scenario.verifier.resume_producers();
    let hubs = scenario.wait_for_pods(HUB_SELECTOR, 2);
    scenario.verifier.publish(hubs[0].address(4150), "direct", 200);
    scenario.verifier.wait_for_ack_count(PUBLISHED_COUNT as usize);
    consumer.wait_for_all(&scenario.verifier);

    let mut failing = Client::connect(hubs[0].address(4150)).subscribe("orders", "refunds", 5);
    let in_flight = [(); DEAD_LETTER_COUNT as usize].map(|()| failing.read_message());
    failing.send_ready(0);
    in_flight.iter().for_each(|message| failing.requeue(message, Duration::ZERO));
    assert_eq!(failing.round_trip(), []);
    drop(failing);

    let cluster = format!("{}/main", scenario.namespace);
    let queries = load_dashboard_queries(&cluster);
    assert!(queries.len() > 50, "{queries:?}");
    wait_for(|| {
        let mismatches = queries.iter().filter_map(|(name, query)| {
            // The quantile of an empty histogram is NaN.
            let values = prometheus.query(query).into_iter().map(|(_, value)| value);
            let sum = values.filter(|value| !value.is_nan()).reduce(|sum, value| sum + value);
            let expected = get_expected_range(name);
            (!sum.is_some_and(|sum| expected.contains(&sum)))
                .then(|| format!("{name}: {query} is {sum:?}, not in {expected:?}\n"))
        });
        Some(mismatches.collect::<String>()).filter(|text| !text.is_empty()).map_or(Ok(()), Err)
    });
    wait_for_series(
        &format!(r#"sum(nsq_topic_messages_total{{topic="orders"}}) == {PUBLISHED_COUNT}"#),
        1,
    );
    wait_for_series(
        &format!("sum by (channel) (nsq_channel_messages_total) == {PUBLISHED_COUNT}"),
        3,
    );
    wait_for_series(&format!("sum(nsq_channel_latency_seconds_count) == {PUBLISHED_COUNT}"), 1);
    wait_for_series(r#"ALERTS{alertname="NsqNoConsumers", channel="audit"}"#, 1);
    wait_for_series(r#"ALERTS{alertname="NsqDeadLetters", channel="refunds"}"#, 1);
    wait_for_series(
        r#"ALERTS{alertname!~"NsqNoConsumers|NsqDeadLetters|NsqComponentDown|NsqReconcileFailing|NsqUnsentMessages"}"#,
        0,
    );

    // Two hubs, one sidecar, two discovery pods and two operator pods.
    wait_for_series("up == 1", 7);
    for (target, _) in prometheus.query("up") {
        lint_metrics(target["instance"].as_str().unwrap().parse().unwrap());
    }
    assert_eq!(read_depth_like_keda(&scenario, "audit"), PUBLISHED_COUNT);
    assert_eq!(read_depth_like_keda(&scenario, "billing"), 0.0);
    check_ui(&scenario);
}

/// Returns the expected sum of a query's series. `name` is `dashboard/panel/refId`.
fn get_expected_range(name: &str) -> RangeInclusive<f64> {
    let exactly = |count: f64| count..=count;
    // `rate` extrapolates by up to a scrape at each end.
    let rate_of = |count: f64| count * 0.95 / WINDOW_SECONDS..=count * 1.1 / WINDOW_SECONDS;
    let up_to = |max: f64| f64::MIN_POSITIVE..=max;
    let queued = 2.0 * PUBLISHED_COUNT - DEAD_LETTER_COUNT;
    let (panel, ref_id) = name.rsplit_once('/').unwrap();
    match (panel, ref_id) {
        ("cluster/Published" | "cluster/Published by topic" | "cluster/Finished", _)
        | ("topic/Published and finished", _) => rate_of(PUBLISHED_COUNT),
        ("topic/Enqueued", _) => rate_of(3.0 * PUBLISHED_COUNT),
        ("cluster/Queued" | "cluster/Queued by channel" | "topic/Queued", _)
        | ("cluster/Channels", "B") => exactly(queued),
        ("cluster/Failed deliveries", "A" | "C")
        | ("topic/Retries" | "topic/Dead letters", "A") => rate_of(DEAD_LETTER_COUNT),
        ("topic/Consumers", _) | ("cluster/Channels", "D") => exactly(1.0),
        ("cluster/Hubs" | "cluster/Leaders", _) => exactly(2.0),
        ("cluster/In-sync replicas", _) => exactly(4.0),
        ("cluster/Replication lag", _) => 0.0..=1e6,
        ("brokers/Brokers", _) => exactly(3.0),
        ("cluster/Oldest message" | "cluster/Age by channel" | "topic/Oldest message", _)
        | ("cluster/Channels", "A") => 1.0..=WINDOW_SECONDS,
        ("topic/End-to-end latency" | "brokers/fsync p99", _) => up_to(300.0),
        // Each of the sidecar's messages is handed off either once, or once per channel.
        ("brokers/Handoff", "A") => *rate_of(400.0).start()..=*rate_of(1200.0).end(),
        ("brokers/Prefetched", _) => 0.0..=*rate_of(PUBLISHED_COUNT + DEAD_LETTER_COUNT).end(),
        ("topic/Log size", _) => 20.0 * PUBLISHED_COUNT..=1e8,
        ("brokers/Replica size", _) => 40.0 * PUBLISHED_COUNT..=2e8,
        ("brokers/Disk quota usage", _) => up_to(0.1),
        ("brokers/Memory", _) => 5e6..=2e9,
        ("brokers/CPU cores" | "brokers/Lookups" | "brokers/Injections", _)
        | ("brokers/Reconciles", "A") => up_to(100.0),
        // The operator also serves scenarios that make it fail.
        ("brokers/Reconciles", "B") => 0.0..=1.0,
        ("brokers/Time until a certificate expires", _) => {
            2.0 * 89.0 * 86400.0..=2.0 * 90.0 * 86400.0
        }
        (
            "cluster/Rejected"
            | "cluster/Rejected publishes"
            | "cluster/Unavailable shards"
            | "cluster/Channels"
            | "cluster/Failed deliveries"
            | "topic/In flight"
            | "topic/At a limit"
            | "topic/Retries"
            | "topic/Deferred"
            | "topic/Dead letters"
            | "topic/Edited messages"
            | "topic/Filtered and dropped"
            | "topic/Topic depth"
            | "brokers/Handoff",
            _,
        ) => exactly(0.0),
        _ => panic!("no expected range is defined for the query {name}"),
    }
}

/// Returns the name and expression of every dashboard query, with its variables substituted.
fn load_dashboard_queries(cluster: &str) -> Vec<(String, String)> {
    let mut queries = Vec::new();
    for file in fs::read_dir(get_repository_path("charts/kube-nsq/files/dashboards")).unwrap() {
        let path = file.unwrap().path();
        let dashboard: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        for panel in iter_array(&dashboard["panels"]) {
            for target in iter_array(&panel["targets"]) {
                let parts = [
                    path.file_stem().unwrap().to_str(),
                    panel["title"].as_str(),
                    target["refId"].as_str(),
                ];
                let query = target["expr"].as_str().unwrap().replace("$cluster", cluster);
                let query = query.replace("$topic", "orders");
                let query = query.replace("$__rate_interval", &format!("{WINDOW_SECONDS}s"));
                queries.push((parts.map(Option::unwrap).join("/"), query));
            }
        }
    }
    queries
}

fn iter_array(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn lint_metrics(target: SocketAddr) {
    let page = HttpClient::new(target).get("/metrics").assert_ok().body;
    let mut promtool =
        Command::new("promtool").args(["check", "metrics"]).stdin(Stdio::piped()).spawn().unwrap();
    promtool.stdin.take().unwrap().write_all(page.as_bytes()).unwrap();
    assert!(promtool.wait().unwrap().success(), "{page}");
}

/// Reads the depth with the KEDA scaler's two calls, as a non-member without credentials.
fn read_depth_like_keda(scenario: &Scenario, channel: &str) -> f64 {
    let response = scenario.create_lookup_client().get("/lookup?topic=orders").assert_ok().json();
    let read_depth = |producer: &Value| {
        let ip = producer["broadcast_address"].as_str().unwrap().parse().unwrap();
        let broker =
            HttpClient::new(SocketAddr::new(ip, producer["http_port"].as_u64().unwrap() as u16));
        let stats = broker
            .get("/stats?format=json&include_clients=false&include_mem=false&topic=orders")
            .assert_ok()
            .json();
        let channel_stats = iter_array(&stats["topics"][0]["channels"])
            .find(|entry| entry["channel_name"] == channel);
        channel_stats.unwrap()["depth"].as_f64().unwrap()
    };
    iter_array(&response["producers"]).map(read_depth).sum()
}

fn check_ui(scenario: &Scenario) {
    let discovery = scenario.wait_for_pods(DISCOVERY_SELECTOR, 2).remove(0);
    assert!(TcpStream::connect(discovery.address(4171)).is_err(), "the UI is open to the network");
    let forward = scenario.port_forward(&discovery, 4171);
    let ui = HttpClient::new(forward.address);
    assert!(ui.get("/").assert_ok().body.contains("kube-nsq"));

    let overview = ui.get("/api/overview").assert_ok().json();
    let orders = &overview["topics"]["orders"];
    assert_eq!(orders["published"].as_f64(), Some(PUBLISHED_COUNT));
    assert_eq!(orders["channels"]["billing"]["finished"].as_f64(), Some(PUBLISHED_COUNT));
    assert_eq!(orders["channels"]["audit"]["depth"].as_f64(), Some(PUBLISHED_COUNT));
    let producer = scenario.wait_for_pods("app=producer", 1).remove(0);
    let listed =
        iter_array(&overview["brokers"]).find(|broker| broker["name"] == producer.name).unwrap();
    assert_eq!(listed["place"], json!({ "namespace": scenario.namespace, "node": producer.node }));

    wait_until("the UI shows the consumer at every broker", || {
        let broker_topics = ui.get("/api/topic?topic=orders").assert_ok().json();
        let has_consumer = |broker_topic: &&Value| {
            iter_array(&broker_topic["clients"]).any(|client| client["channel"] == "billing")
        };
        iter_array(&broker_topics).filter(has_consumer).count() == 3
    });
    let dead_letters = ui.get("/api/messages?topic=orders.refunds.dead").assert_ok().json();
    let ids: BTreeSet<_> = iter_array(&dead_letters["messages"])
        .map(|message| message["origin"]["id"].as_str())
        .collect();
    assert_eq!(ids.len() as f64, DEAD_LETTER_COUNT);
    let rejection = ui.post("/api/change?action=delete&topic=orders&channel=audit", "");
    assert_eq!(rejection.json()["message"], "DECLARED");
    ui.post("/api/change?action=empty&topic=orders&channel=audit", "").assert_ok();
    wait_until("audit is empty", || read_depth_like_keda(scenario, "audit") == 0.0);
}
