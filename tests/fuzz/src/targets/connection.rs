//! Fuzzes a client connection to a complete broker.

use std::sync::LazyLock;

use nsq_protocol::{IdentifyResponse, frame};
use nsqd::Options;
use serde_json::Value;

use crate::broker::{MAX_BODY_SIZE, Peer, parse_frames, parse_options, with_broker};
use crate::input::{add_length_prefix, split_packets};

static UNCOMPRESSED_OPTIONS: LazyLock<Options> = LazyLock::new(|| {
    let mut options = parse_options("");
    (options.negotiation.snappy, options.negotiation.deflate) = (false, false);
    options
});

/// The input is a client's byte stream. Responses must not depend on packet boundaries.
pub fn check(input: &[u8]) {
    let collect_responses = |packets: &[&[u8]]| {
        let response = exchange_packets(packets);
        // Deliveries and FIN, REQ and TOUCH failures depend on timing, so they are excluded.
        let frames = parse_frames(&response).into_iter().filter(|(frame_type, data)| {
            let timing_errors = [&b"E_FIN_FAILED"[..], b"E_REQ_FAILED", b"E_TOUCH_FAILED"];
            *frame_type != frame::MESSAGE
                && !timing_errors.iter().any(|code| data.starts_with(code))
        });
        frames.map(|(_, data)| data.escape_ascii().to_string()).collect::<Vec<_>>()
    };
    assert_eq!(collect_responses(&[input]), collect_responses(&split_packets(input)));
}

/// The input is an IDENTIFY body. It is accepted only if it is JSON within the broker's limits.
pub fn check_identify(input: &[u8]) {
    let response = exchange_packets(&[b"IDENTIFY\n", &add_length_prefix(input)]);
    let [(frame_type, data)] = parse_frames(&response)[..] else {
        panic!("expected exactly one frame, received {response:?}")
    };
    if frame_type == frame::ERROR {
        return assert!(data.starts_with(b"E_BAD_BODY "), "{}", data.escape_ascii());
    }
    let request: Value = serde_json::from_slice(input).unwrap();
    assert!((request.is_object() || request.is_null()) && input.len() <= MAX_BODY_SIZE);
    if data != frame::OK {
        let negotiated: IdentifyResponse = serde_json::from_slice(data).unwrap();
        assert!((1000..=negotiated.max_msg_timeout).contains(&negotiated.msg_timeout));
        assert!(
            negotiated.deflate_level <= negotiated.max_deflate_level
                && negotiated.sample_rate < 100
        );
        assert!(!(negotiated.tls_v1 || negotiated.snappy || negotiated.deflate));
    }
}

fn exchange_packets(packets: &[&[u8]]) -> Vec<u8> {
    with_broker(&UNCOMPRESSED_OPTIONS, async |broker| {
        let (mut client, mut response) = (Peer::connect_client(&broker).await, Vec::new());
        for packet in packets {
            response.extend(client.exchange(packet).await);
        }
        response
    })
}
