//! `nsq_to_http`.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use nsq_broker_tests::mock::HttpServer;

use crate::support::*;

const TO_HTTP: &str = "nsq_to_http -topic t -channel c";

fn start_http_server() -> HttpServer {
    HttpServer::start(None, |_| (200, String::new()))
}

#[test]
fn consumers_of_one_channel_share_messages_evenly() {
    let (broker, servers) =
        (create_standalone_nsqd().start(), [(); 3].map(|()| start_http_server()));
    broker.create_channel("t", "c");
    let _tools = servers.each_ref().map(|server| {
        start_command(&format!(
            "{TO_HTTP} --post=http://{}/ {}",
            server.address,
            format_lookup_flag(&broker)
        ))
    });
    wait_for_ready_consumers(&broker, "c", 3);
    make_bodies(0..6).iter().for_each(|body| broker.connect().publish("t", body));
    broker.wait_until_finished("t", "c");
    assert_eq!(servers.map(|server| server.requests().len()), [2, 2, 2]);
}

#[test]
fn post_sends_body_and_headers() {
    let (broker, server) = (start_broker_with(&["{}"]), start_http_server());
    let flags = format!(
        "-content-type a/b -post http://u:p@{}/in {}",
        server.address,
        format_tcp_flag(&broker)
    );
    let _tool =
        NsqctlProcess::start_with(Path::new(NSQCTL), &format!("{TO_HTTP} {flags}"), |command| {
            command.args(["-header", "X-Time: 12:30"]);
        });
    broker.wait_until_finished("t", "c");
    let request = server.requests().remove(0);
    for part in
        ["POST /in ", "content-type: a/b\r", "x-time: 12:30\r", "Basic dTpw\r", "\r\n\r\n{}"]
    {
        assert!(request.contains(part), "{part:?} is not in {request:?}");
    }
}

#[test]
fn get_url_encodes_the_body() {
    let (broker, server) = (start_broker_with(&[b"a b&c=#\r\n\xff"]), start_http_server());
    let _tool = start_command(&format!(
        "{TO_HTTP} -get http://{}/?x=%2F&m=%s {}",
        server.address,
        format_tcp_flag(&broker)
    ));
    broker.wait_until_finished("t", "c");
    assert!(server.requests()[0].starts_with("GET /?x=%2F&m=a+b%26c%3D%23%0D%0A%FF HTTP/1.1\r\n"));
}

#[test]
fn mode_and_sample_determine_request_counts() {
    for (flags, counts) in
        [("-mode round-robin", [3, 3]), ("-mode all", [6, 6]), ("-sample 0", [0, 0])]
    {
        let (broker, servers) =
            (start_broker_with(&make_bodies(0..6)), [start_http_server(), start_http_server()]);
        let posts =
            servers.each_ref().map(|server| format!("-post http://{}/", server.address)).join(" ");
        let _tool =
            start_command(&format!("{TO_HTTP} {flags} {posts} {}", format_tcp_flag(&broker)));
        broker.wait_until_finished("t", "c");
        assert_eq!(servers.map(|server| server.requests().len()), counts, "{flags}");
    }
}

#[test]
fn failed_message_is_retried_without_an_attempt_limit() {
    let (broker, calls) = (start_broker_with(&["a"]), Arc::new(AtomicUsize::new(0)));
    let server = HttpServer::start(None, move |_| {
        (if calls.fetch_add(1, Ordering::Relaxed) < 7 { 503 } else { 200 }, String::new())
    });
    let short_delays =
        "-consumer-opt default_requeue_delay,1ms -consumer-opt max_backoff_duration,5ms";
    let _tool = start_command(&format!(
        "{TO_HTTP} {short_delays} -post http://{}/ {}",
        server.address,
        format_tcp_flag(&broker)
    ));
    broker.wait_until_finished("t", "c");
    assert!(server.requests().len() >= 8);
}

#[test]
fn failure_defers_the_message_and_starts_backoff() {
    let (broker, server) =
        (start_broker_with(&["a"]), HttpServer::start(None, |_| (302, String::new())));
    let flags = format!("-consumer-opt backoff_multiplier,1m -post http://{}/", server.address);
    let _tool = start_command(&format!("{TO_HTTP} {flags} {}", format_tcp_flag(&broker)));
    wait_until("the backoff", || {
        let stats = broker.fetch_channel_stats("t", "c");
        stats["deferred_count"] == 1 && stats["clients"][0]["ready_count"] == 0
    });
}

#[test]
fn requests_fail_over_without_requeueing_when_a_destination_is_down() {
    let (_socket, closed) = reserve_closed_port();
    for mode in BALANCING_MODES {
        let (broker, server) = (start_broker_with(&make_bodies(0..40)), start_http_server());
        let posts = format!("-post http://{}/ -post http://{closed}/", server.address);
        let _tool =
            start_command(&format!("{TO_HTTP} -mode {mode} {posts} {}", format_tcp_flag(&broker)));
        broker.wait_until_finished("t", "c");
        assert_eq!(broker.fetch_channel_stats("t", "c")["requeue_count"], 0, "{mode}");
        assert_eq!(server.requests().len(), 40, "{mode}");
    }
}
