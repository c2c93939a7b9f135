//! Dead-letter queues and redrive.

use std::collections::HashSet;
use std::time::Duration;

use super::*;

/// Requeues every delivery until `count` messages have reached `max_attempts`, and returns those
/// messages.
fn exhaust_attempts(consumer: &mut Client, count: usize, max_attempts: u16) -> Vec<Message> {
    let mut failed = Vec::new();
    while failed.len() < count {
        let message = consumer.read_message();
        assert!(message.attempts <= max_attempts, "{message:?}");
        consumer.requeue(&message, Duration::ZERO);
        failed.extend((message.attempts == max_attempts).then_some(message));
    }
    failed
}

#[track_caller]
fn redrive(broker: &Broker, query: &str) -> Value {
    broker.http().post(&format!("/channel/redrive?topic=t&{query}"), "").assert_ok().json()["redriven"]
        .take()
}

#[test]
fn dead_letter_records_its_origin_and_is_redriven_with_its_original_id() {
    let mut broker = ManifestBroker::start(format_topic_manifests(
        "",
        &[("c", "deadLetter: {}"), ("other", "")],
    ));
    broker.publish(&[b"\xff\x00 binary"]);
    let failed = exhaust_attempts(&mut broker.subscribe("c", 1), 1, 5).remove(0);
    broker.wait_for_metric("nsq_channel_dead_lettered_total", 1);
    broker.subscribe("other", 1).consume(1);
    broker.wait_until_finished("t", "other");
    broker.terminate();
    broker.restart();

    let mut dead_letter = broker.browse(&format!("topic=t.c.dead&id={}", failed.id)).remove(0);
    let client = dead_letter["origin"].as_object_mut().unwrap().remove("client").unwrap();
    assert_eq!(client["hostname"], "127.0.0.1");
    let origin = json!({ "topic": "t", "channel": "c", "id": failed.id, "timestamp": failed.timestamp_ns, "attempts": 5, "cause": "requeued" });
    assert_eq!((&dead_letter["origin"], &dead_letter["attempts"]), (&origin, &json!(0)));
    assert_ne!(dead_letter["id"], failed.id);

    assert_eq!(redrive(&broker, "channel=c"), 1);
    assert_eq!(
        (redrive(&broker, "channel=c"), broker.browse("topic=t.c.dead")),
        (json!(0), vec![])
    );
    broker.restart();
    let redriven = broker.subscribe("c", 1).read_message();
    assert_eq!((redriven.id, redriven.body, redriven.attempts), (failed.id, failed.body, 1));
    assert!(redriven.timestamp_ns > failed.timestamp_ns);
    assert_eq!(broker.count_unfinished("t", "other"), 0);
}

#[test]
fn sigkill_during_dead_lettering_or_redrive_loses_no_message() {
    let mut broker =
        ManifestBroker::start(format_topic_manifests("", &[("c", "deadLetter: {maxAttempts: 1}")]));
    let bodies = generate_bodies(600);
    broker.publish(&bodies);
    for round in 0..6 {
        if round % 2 == 0 {
            exhaust_attempts(&mut broker.subscribe("c", 50), 100, 1);
        } else {
            let mut http_client = Client::connect_without_magic(broker.address("HTTP"));
            http_client.send(
                "POST /channel/redrive?topic=t&channel=c HTTP/1.1\r\nHost: localhost\r\n\r\n",
            );
            std::thread::sleep(Duration::from_millis(round * round));
        }
        broker.restart();
        broker.post_admin_request("/topic/create?topic=t.c.dead");
        // Reads the source before the destination, so that a message in transit is found in at
        // least one.
        let queries = ["topic=t&channel=c", "topic=t.c.dead"];
        let stored_bodies: HashSet<_> =
            queries.iter().flat_map(|query| broker.browse_bodies(query)).collect();
        assert_eq!(stored_bodies.len(), bodies.len());
    }
}

#[test]
fn redrive_from_a_shared_topic_moves_only_the_selected_messages() {
    let setting = "deadLetter: {maxAttempts: 2, topic: dlq}";
    let broker =
        ManifestBroker::start(format_topic_manifests("", &[("c", setting), ("d", setting)]));
    ["alerts", "archive"].iter().for_each(|channel| broker.create_channel("dlq", channel));
    let bodies = generate_bodies(3);
    broker.publish(&bodies);
    let [failed, _] =
        ["c", "d"].map(|channel| exhaust_attempts(&mut broker.subscribe(channel, 10), 3, 2));
    wait_until("the dead letters", || broker.count_unfinished("dlq", "archive") == 6);

    assert_eq!(redrive(&broker, &format!("channel=c&id={}", failed[1].id)), 1);
    assert_delivers(&broker, "t", "c", &[failed[1].text()]);
    let count_own = |channel| broker.browse(&format!("topic=dlq&origin=t/{channel}")).len();
    assert_eq!(["c", "d", "e"].map(count_own), [2, 3, 0]);
    let dead_letters = broker.browse("topic=dlq");
    let dead_letter =
        dead_letters.iter().find(|dead_letter| dead_letter["origin"]["channel"] == "c").unwrap();
    assert_eq!(
        redrive(&broker, &format!("channel=c&id={}", dead_letter["id"].as_str().unwrap())),
        1
    );
    assert_delivers(&broker, "t", "c", &[dead_letter["body"].as_str().unwrap()]);
    assert_eq!(redrive(&broker, "channel=c"), 1);

    broker.wait_until_finished("t", "d");
    for channel in ["alerts", "archive"] {
        let remaining = assert_delivers(&broker, "dlq", channel, &bodies);
        assert!(remaining.iter().all(|dead_letter| dead_letter.attempts == 1), "{remaining:?}");
    }
}

#[test]
fn dead_letters_skipped_by_redrive_do_not_count_towards_max_deferred() {
    let manifests = format_topic_manifests("", &[("c", "deadLetter: {maxAttempts: 1}")]);
    let mut broker = ManifestBroker::start_with(
        create_standalone_nsqd().with_flag("--max-deferred=100"),
        manifests,
    );
    let mut bodies = generate_bodies(300);
    broker.publish(&bodies);
    let selected = exhaust_attempts(&mut broker.subscribe("c", 1), 300, 1).remove(250);
    broker.wait_for_metric("nsq_channel_dead_lettered_total", 300);
    assert_eq!(redrive(&broker, &format!("channel=c&id={}", selected.id)), 1);
    broker.terminate();
    broker.restart();

    broker.connect().publish_deferred("t.c.dead", Duration::from_millis(1), "later");
    assert_delivers(&broker, "t", "c", &[selected.text()]);
    bodies[250] = "later".to_owned();
    assert_delivers(&broker, "t.c.dead", "reader", &bodies);
}

#[test]
fn dead_lettering_unblocks_the_ordering_key() {
    let broker = ManifestBroker::start(format_topic_manifests(
        "",
        &[("c", "ordering: {key: /key}, deadLetter: {maxAttempts: 2}")],
    ));
    let bodies = generate_keyed_bodies(0..3, 1);
    broker.publish(&bodies);
    let mut consumer = broker.subscribe("c", 10);
    assert_eq!(collect_bodies(&exhaust_attempts(&mut consumer, 3, 2)), bodies);
    broker.wait_for_metric("nsq_channel_dead_lettered_total", 3);
    assert_eq!(redrive(&broker, "channel=c"), 3);
    assert_eq!(collect_bodies(&consumer.consume(3)), bodies);
}

#[test]
fn dead_letters_bypass_deduplication() {
    let dlq = format_manifest("Topic", "dlq", "cluster: main, deduplicate: {key: /n, window: 1h}");
    let channel = [("c", "deadLetter: {maxAttempts: 1, topic: dlq}")];
    let broker = ManifestBroker::start(format_topic_manifests("", &channel) + &dlq);
    broker.publish(&generate_keyed_bodies(0..1, 1));
    let mut consumer = broker.subscribe("c", 1);
    for round in 1..=2 {
        exhaust_attempts(&mut consumer, 1, 1);
        broker.wait_for_metric("nsq_channel_dead_lettered_total", round);
        assert_eq!(redrive(&broker, "channel=c"), 1);
    }
}

#[test]
fn dead_letters_stay_in_their_channel_while_the_dead_letter_topic_is_full() {
    let format_manifests = |limit| {
        format_topic_manifests("", &[("c", "deadLetter: {maxAttempts: 1, topic: dlq}")])
            + &format_manifest(
                "Topic",
                "dlq",
                &format!("cluster: main, limits: {{maxSize: {limit}}}"),
            )
    };
    let broker = ManifestBroker::start(format_manifests("1"));
    publish_each(&broker, "dlq", &["filler"]);
    broker.publish(&["poison"]);
    exhaust_attempts(&mut broker.subscribe("c", 1), 1, 1);
    wait_until("a warning", || broker.read_log().contains("cannot move dead letters"));
    assert_eq!(broker.browse_bodies("topic=t&channel=c"), ["poison"]);
    broker.apply_manifests(&format_manifests("1Mi"));
    assert_delivers(&broker, "dlq", "reader", &["filler", "poison"]);
}

#[test]
fn archived_dead_letters_are_redriven_once_by_concurrent_requests() {
    let mut broker =
        ManifestBroker::start(format_topic_manifests("", &[("c", "deadLetter: {maxAttempts: 1}")]));
    let bodies = generate_bodies(50);
    broker.publish(&bodies);
    exhaust_attempts(&mut broker.subscribe("c", 50), 50, 1);
    assert_delivers(&broker, "t.c.dead", "archive", &bodies);
    broker.terminate();
    broker.restart();

    assert_eq!(broker.browse("topic=t.c.dead&state=retained").len(), 50);
    let counts = std::thread::scope(|scope| {
        let requests = [(); 4].map(|()| scope.spawn(|| redrive(&broker, "channel=c")));
        requests.map(|request| request.join().unwrap().as_u64().unwrap())
    });
    assert_eq!(counts.iter().sum::<u64>(), 50);
    broker.restart();
    assert_eq!(redrive(&broker, "channel=c"), 0);
    assert_delivers(&broker, "t", "c", &bodies);
}
