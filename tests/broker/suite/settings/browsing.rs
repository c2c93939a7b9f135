//! Browsing messages with `/messages`, without consuming them.

use nsq_broker_tests::HttpClient;

use super::*;

#[test]
fn browsing_filters_by_id_time_key_and_regex_without_consuming() {
    let mut broker = ManifestBroker::start(format_topic_manifests("", &[("c", "")]));
    let bodies = generate_keyed_bodies(0..12, 3);
    publish_each(&broker, "t", &bodies);
    broker.restart();
    let messages = broker.browse("topic=t");
    let (id, get_timestamp) =
        (messages[4]["id"].as_str().unwrap(), |index: usize| &messages[index]["timestamp"]);
    for (query, expected) in [
        (format!("id={id}"), vec![4]),
        (format!("from={}&to={}", get_timestamp(2), get_timestamp(4)), vec![2, 3, 4]),
        ("to=2020-01-01T00:00:00Z".to_owned(), vec![]),
        ("key=/key&equals=1".to_owned(), vec![1, 4, 7, 10]),
        ("key=/n&matches=%5E1".to_owned(), vec![1, 10, 11]),
        (format!("matches=key.:2&from={}&limit=1", get_timestamp(3)), vec![5, 8, 11]),
    ] {
        let expected: Vec<_> = expected.into_iter().map(|index| bodies[index].clone()).collect();
        assert_eq!(broker.browse_bodies(&format!("topic=t&{query}")), expected, "{query}");
    }
    let delivered = assert_delivers(&broker, "t", "c", &bodies);
    assert_eq!((&*delivered[4].id, delivered[4].attempts), (id, 1));
    assert_eq!(broker.browse_bodies("topic=t"), EMPTY_LIST);
}

#[test]
fn browsing_a_channel_lists_its_unfinished_messages() {
    let broker =
        ManifestBroker::start(format_topic_manifests("retention: {maxAge: 1h}", &[("c", "")]));
    broker.publish(&["finished", "requeued", "in flight", "queued"]);
    let mut consumer = broker.subscribe("c", 1);
    consumer.consume(1);
    let requeued = consumer.read_message();
    consumer.requeue(&requeued, HOUR);
    consumer.read_message();
    assert_eq!(broker.browse_bodies("topic=t&channel=c"), ["requeued", "in flight", "queued"]);
    assert_eq!(broker.browse_bodies("topic=t"), ["finished", "requeued", "in flight", "queued"]);

    broker.publish(&[b"\xff"]);
    assert_eq!(broker.browse("topic=t")[4]["body_base64"], "/w==");
}

#[test]
fn pages_span_segments_without_gap_or_overlap() {
    let broker = ManifestBroker::start_with(
        create_standalone_nsqd().with_flag(SMALL_SEGMENTS),
        format_topic_manifests("", &[]),
    );
    let bodies = generate_large_bodies(300);
    bodies.chunks(30).for_each(|batch| broker.publish(batch));
    assert_eq!(broker.fetch_page("topic=t").json()["messages"].as_array().unwrap().len(), 100);
    for limit in [7, 30, 1000] {
        let browse = |order| broker.browse_bodies(&format!("topic=t&limit={limit}{order}"));
        assert!(browse("") == bodies && browse("&order=oldest") == bodies, "{limit}");
        assert!(browse("&order=newest").iter().rev().eq(&bodies), "{limit}");
    }
}

#[test]
fn cursor_of_another_topic_is_not_reported_as_corruption() {
    let mut broker = ManifestBroker::start(format_topic_manifests("", &[]));
    publish_each(&broker, "other", &["a", "b"]);
    let cursor = broker.fetch_page("topic=other&limit=1").json()["next"].take();
    let bodies = generate_large_bodies(3);
    publish_each(&broker, "t", &bodies);
    for _from_memory_then_disk in 0..2 {
        let page = broker
            .fetch_page(&format!("topic=t&cursor={}", cursor.as_str().unwrap()))
            .assert_ok()
            .json();
        assert_eq!(page["messages"][0]["body"], bodies[1]);
        let log = broker.read_log();
        assert!(!log.contains("corrupt") && !log.contains("damaged"), "{log}");
        broker.terminate();
        broker.restart();
    }
}

#[test]
fn invalid_query_error_names_the_cause() {
    let broker = ManifestBroker::start(format_topic_manifests("", &[("c", "")]));
    for (query, status, expected_error) in [
        ("", 400, "MISSING_ARG_TOPIC"),
        ("topic=none", 404, "TOPIC_NOT_FOUND"),
        ("topic=t&channel=none", 404, "CHANNEL_NOT_FOUND"),
        ("topic=t&id=12", 400, "id: "),
        ("topic=t&from=yesterday", 400, "from: "),
        ("topic=t&key=n&equals=1", 400, "key: "),
        ("topic=t&key=/n", 400, "needs equals or matches"),
        ("topic=t&matches=(", 400, "unclosed group"),
        ("topic=t&limit=0", 400, "limit: "),
        ("topic=t&cursor=1", 400, "cursor: "),
    ] {
        let rejection = broker.fetch_page(query);
        assert!(
            rejection.status == status && rejection.body.contains(expected_error),
            "{query}: {rejection:?}"
        );
    }
}

#[test]
fn browse_rewind_and_redrive_require_admin_access() {
    let manifests = format_topic_manifests("retention: {maxAge: 1h}", &[("c", "deadLetter: {}")]);
    let default_broker = ManifestBroker::start(&manifests);
    // With AUTH enabled, a loopback address does not authorize these requests. They never contact
    // the AUTH server.
    let auth_broker = ManifestBroker::start_with(
        create_standalone_nsqd().with_flag("--auth-http-address=127.0.0.1:1"),
        &manifests,
    );
    for port in ["HTTP", "LOOKUP"] {
        for (method, target) in [
            ("GET", "/messages?topic=t"),
            ("GET", "/channel/rewind?topic=t&channel=c&to=Beginning"),
            ("POST", "/channel/rewind?topic=t&channel=c&to=Beginning"),
            ("POST", "/channel/redrive?topic=t&channel=c"),
        ] {
            let create_client = |broker: &Broker| HttpClient::new(broker.address(port));
            let clients = [
                create_client(&default_broker),
                create_client(&default_broker).with_header("Origin", "http://page.example"),
                create_client(&auth_broker),
            ];
            let statuses = clients.map(|client| client.request(method, target, "").status);
            assert_eq!(statuses, [200, 403, 403], "{port} {target}");
        }
    }
    for (host, status) in [("localhost:4151", 200), ("[::1]", 200), ("rebound.example:4151", 403)] {
        assert_eq!(
            default_broker.http().with_header("Host", host).get("/messages?topic=t").status,
            status
        );
    }
}
