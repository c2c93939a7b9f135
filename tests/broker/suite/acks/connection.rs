//! What a TCP connection does while its publishes wait.

use std::io::Write;
use std::net::Shutdown;

use super::*;

/// Starts a cluster whose sidecar has no link until the hub is restarted.
fn start_unlinked_cluster() -> (Cluster, Broker) {
    let (mut cluster, sidecar) =
        start_cluster(create_nsqd().with_flag(LONG_ACK_TIMEOUT), Acks::Hub);
    kill_hub(&mut cluster, &sidecar);
    (cluster, sidecar)
}

#[test]
fn later_publishes_are_written_while_the_first_waits() {
    let (cluster, sidecar) = start_cluster(create_nsqd().with_flag(LONG_ACK_TIMEOUT), Acks::Hub);
    let mut producer = sidecar.connect();
    cluster.hubs[0].send_signal(Signal::STOP);
    for count in 1..=3 {
        producer.send(encode_publish("t", "x"));
        wait_for_fields(json!({ "message_count": count }), || sidecar.fetch_topic_stats("t"));
    }
    cluster.hubs[0].send_signal(Signal::CONT);
    (0..3).for_each(|_| assert_eq!(producer.read_frame().unwrap().summary(), "OK"));
}

#[test]
fn consumer_commands_run_during_a_wait_and_replies_keep_their_order() {
    let (mut cluster, sidecar) = start_unlinked_cluster();
    let mut client = sidecar.connect().subscribe("e#ephemeral", "c", 1);
    client.send(encode_publish("t", "first"));
    for body in ["a", "b"] {
        sidecar.connect().publish("e#ephemeral", body);
        assert_eq!(client.consume(1)[0].text(), body);
    }
    sidecar.wait_until_finished("e#ephemeral", "c");
    client.send("TOUCH no-such-message!\n");
    client.send(encode_publish("other#ephemeral", "x"));
    client.send("REQ no-such-message! 0\n");
    client.send(encode_publish("t", "second"));
    client.send("UNKNOWN\n");

    cluster.hubs[0].restart();
    let expected = ["OK", "E_TOUCH_FAILED", "OK", "E_REQ_FAILED", "OK", "E_INVALID"];
    assert_eq!(client.read_until_closed(), expected);
    assert_delivers(&cluster.hubs[0], "t", "c", &["first", "second"]);
}

#[test]
fn subscription_and_its_messages_follow_the_reply_of_an_earlier_publish() {
    let broker = create_nsqd().start();
    let mut client = broker.connect();
    client.send([encode_publish("t", "x"), b"SUB t c\nRDY 1\n".into()].concat());
    let frames = [(); 3].map(|()| client.read_frame().unwrap().summary().to_owned());
    assert_eq!(frames, ["OK", "OK", "message"]);
}

#[test]
fn half_closed_connection_gets_its_replies() {
    let broker = create_nsqd().start();
    let mut socket = broker.connect().into_socket();
    socket.write_all(&encode_publish("t", "x")).unwrap();
    socket.shutdown(Shutdown::Write).unwrap();
    assert_eq!(wire::read_frame(&mut socket).unwrap(), (wire::RESPONSE, b"OK".to_vec()));
}

#[test]
fn blocked_client_gets_heartbeats_and_is_not_timed_out() {
    /// Together, far more than the broker and the kernel buffer.
    const MESSAGE_COUNT: usize = 64;
    const BODY_LEN: usize = 500_000;

    let (mut cluster, sidecar) = start_unlinked_cluster();
    let mut socket = connect_with_heartbeats(&sidecar).into_socket();
    let mut writer = socket.try_clone().unwrap();
    let writer = std::thread::spawn(move || {
        let command = wire::encode_command("PUB t", vec![b'x'; BODY_LEN]);
        (0..MESSAGE_COUNT).for_each(|_| writer.write_all(&command).unwrap());
    });
    let mut read_response = || String::from_utf8(wire::read_frame(&mut socket).unwrap().1).unwrap();
    // A silent client is otherwise closed after two intervals.
    (0..3).for_each(|_| assert_eq!(read_response(), wire::HEARTBEAT));
    assert!(!writer.is_finished());

    cluster.hubs[0].restart();
    let replies = std::iter::repeat_with(read_response).filter(|text| text != wire::HEARTBEAT);
    replies.take(MESSAGE_COUNT).for_each(|reply| assert_eq!(reply, "OK"));
    writer.join().unwrap();
}
