//! Snappy and deflate compression, with and without TLS.

use std::io::{Read, Write};

use nsq_broker_tests::{Client, wire};
use serde_json::{Value, json};

use crate::support::*;
use crate::tls::Pki;

const ALGORITHMS: [&str; 2] = ["snappy", "deflate"];

fn encode_identify(algorithm: &str) -> Vec<u8> {
    wire::encode_command(
        "IDENTIFY",
        json!({ "feature_negotiation": true, algorithm: true }).to_string(),
    )
}

fn compress(algorithm: &str, bytes: &[u8]) -> Vec<u8> {
    if algorithm == "snappy" {
        let mut compressed = Vec::new();
        snap::read::FrameEncoder::new(bytes).read_to_end(&mut compressed).unwrap();
        return compressed;
    }
    let mut encoder = flate2::write::DeflateEncoder::new(Vec::new(), Default::default());
    encoder.write_all(bytes).and_then(|()| encoder.flush()).unwrap();
    encoder.get_ref().clone()
}

/// Reads the IDENTIFY response, enables compression, and reads the `OK` that confirms it.
fn complete_upgrade(client: &mut Client, algorithm: &str) {
    client.read_frame_unbuffered().unwrap();
    client.stream = if algorithm == "snappy" {
        client.stream.with_snappy()
    } else {
        client.stream.with_deflate()
    };
    assert_eq!(client.read_frame_unbuffered().unwrap().summary(), "OK");
}

#[test]
fn messages_of_every_size_are_flushed_without_further_traffic() {
    let pki = Pki::generate();
    let broker = pki.create_nsqd().start();
    let mut random = fastrand::Rng::with_seed(1);
    for (index, (algorithm, tls)) in
        ALGORITHMS.iter().flat_map(|algorithm| [(algorithm, false), (algorithm, true)]).enumerate()
    {
        let topic = format!("t{index}");
        let tls = tls.then(|| pki.ca.create_client_config(None));
        let connect =
            || broker.connect().upgrade(json!({ *algorithm: true }), tls.clone()).unwrap();
        let (mut producer, mut consumer) = (connect(), connect().subscribe(&topic, "c", 100));
        for len in [1, 200, 65_501, 65_502, 65_536, 1 << 20] {
            let random_body = std::iter::repeat_with(|| random.u8(..)).take(len).collect();
            for body in [random_body, vec![b'x'; len]] {
                producer.publish(&topic, &body);
                assert!(consumer.consume(1)[0].body == body, "{algorithm}, {len} bytes");
            }
        }
        producer.publish_batch(&topic, &generate_large_bodies(2000));
        assert_eq!(collect_sorted_bodies(&consumer.consume(2000)), generate_large_bodies(2000));
        broker.wait_until_finished(&topic, "c");
        let expected = json!({ "snappy": *algorithm == "snappy", "deflate": *algorithm == "deflate", "tls": tls.is_some() });
        wait_for_fields(expected, || broker.fetch_channel_stats(&topic, "c")["clients"][0].clone());
    }
}

#[test]
fn compression_begins_at_the_byte_after_identify() {
    let broker = create_nsqd().start();
    for algorithm in ALGORITHMS {
        let encode_publish = |body| wire::encode_command(&format!("PUB {algorithm}"), body);
        let mut client = broker.connect();
        client.send(
            [
                encode_publish("plain"),
                encode_identify(algorithm),
                compress(algorithm, &encode_publish("compressed")),
            ]
            .concat(),
        );
        assert_eq!(client.read_frame_unbuffered().unwrap().summary(), "OK");
        complete_upgrade(&mut client, algorithm);
        assert_eq!(client.read_frame_unbuffered().unwrap().summary(), "OK");
        assert_delivers(&broker, algorithm, "c", &["plain", "compressed"]);
    }
}

#[test]
fn compressed_input_can_arrive_byte_by_byte() {
    let broker = create_nsqd().start();
    for algorithm in ALGORITHMS {
        let mut client = broker.connect();
        let mut socket = client.stream.clone();
        client.send(encode_identify(algorithm));
        complete_upgrade(&mut client, algorithm);
        for byte in compress(algorithm, &wire::encode_command("PUB t", "x".repeat(100))) {
            socket.write_all(&[byte]).unwrap();
            // Gives the broker time to read each byte separately.
            std::thread::sleep(SECOND / 500);
        }
        assert_eq!(client.read_frame().unwrap().summary(), "OK");
    }
}

#[test]
fn flags_control_which_compression_is_negotiated() {
    let negotiate = |flags: &[&str], requested: Value| {
        let broker = flags.iter().fold(create_nsqd(), |nsqd, flag| nsqd.with_flag(*flag)).start();
        let mut client = broker.connect();
        client.send(wire::encode_command("IDENTIFY", requested.to_string()));
        client.read_frame_unbuffered().unwrap().summary().to_owned()
    };
    let both_algorithms =
        json!({ "feature_negotiation": true, "snappy": true, "deflate": true, "deflate_level": 9 });
    assert_eq!(negotiate(&[], both_algorithms.clone()), "E_IDENTIFY_FAILED");
    let negotiated = negotiate(&["-snappy=false", "-max-deflate-level=3"], both_algorithms.clone());
    let expected = json!({ "snappy": false, "deflate": true, "deflate_level": 3 });
    wait_for_fields(expected, || negotiated.parse().unwrap());
    let negotiated = negotiate(&["-snappy=false", "-deflate=false"], both_algorithms);
    wait_for_fields(json!({ "snappy": false, "deflate": false }), || negotiated.parse().unwrap());
    assert_eq!(negotiate(&[], json!({ "snappy": true })), "OK");
}

#[test]
fn compression_cannot_be_negotiated_twice() {
    let broker = create_nsqd().start();
    let mut client = broker.connect().upgrade(json!({ "snappy": true }), None).unwrap();
    client.send(encode_identify("deflate"));
    assert_eq!(client.read_until_closed(), ["E_IDENTIFY_FAILED"]);
}

#[test]
fn corrupt_stream_closes_the_connection_and_publishes_nothing() {
    let broker = create_nsqd().start();
    let valid_stream = compress("snappy", &wire::encode_command("PUB t", "x"));
    let prefix = &valid_stream[..10];
    let mut wrong_checksum = valid_stream.clone();
    wrong_checksum[14] ^= 1;
    for (algorithm, bytes) in [
        ("snappy", wrong_checksum),
        ("snappy", valid_stream[10..].to_vec()),
        ("snappy", [prefix, b"\x00\xff\xff\xff"].concat()),
        ("snappy", [prefix, b"\x02\x00\x00\x00"].concat()),
        ("snappy", [prefix, b"\x00\x09\0\0\0\0\0\0\xff\xff\xff\xff\x0f"].concat()),
        ("deflate", vec![0xff; 16]),
    ] {
        let mut client = broker.connect();
        let mut socket = client.stream.clone();
        client.send(encode_identify(algorithm));
        complete_upgrade(&mut client, algorithm);
        socket.write_all(&bytes).unwrap();
        assert_eq!(client.read_until_closed(), EMPTY_LIST, "{bytes:?}");
    }
    assert!(broker.fetch_topic_stats("t").is_null());
}

#[cfg(target_os = "linux")]
#[test]
fn size_limits_apply_to_decompressed_input() {
    let broker = create_nsqd().start();
    broker.connect().upgrade(json!({ "deflate": true }), None).unwrap().publish("t", "warm-up");
    let peak_before = broker.measure_usage().peak_resident_bytes;
    // Each chunk ends on a byte boundary and has no back-reference to earlier data, so it can be
    // repeated.
    let chunk = compress("deflate", &vec![b'x'; 1 << 20]);
    for (prefix, code) in [(&b"PUB t\n\x7f\xff\xff\xff"[..], "E_BAD_MESSAGE"), (b"x", "E_INVALID")]
    {
        let mut client = broker.connect();
        let mut socket = client.stream.clone();
        client.send(encode_identify("deflate"));
        complete_upgrade(&mut client, "deflate");
        let _ = socket.write_all(&[compress("deflate", prefix), chunk.repeat(200)].concat());
        assert_eq!(client.read_until_closed(), [code]);
    }
    assert!(broker.measure_usage().peak_resident_bytes < peak_before + (16 << 20));
}
