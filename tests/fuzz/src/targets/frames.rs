//! The input is what a broker sends. It decodes to the same frames however it is split into
//! packets, and encoding those frames reproduces the bytes consumed.

use nsq_protocol::frame::{self, DecodeError, Frame, MessageFrame};

use crate::input::{add_length_prefix, split_packets};

/// Panics if decoding `input` depends on packet boundaries, or alters a byte.
pub fn check(input: &[u8]) {
    let frames = decode_packets(input, &[input]);
    assert_eq!(decode_packets(input, &split_packets(input)), frames);
    let encoded: Vec<_> = frames.into_iter().flatten().flat_map(encode_frame).collect();
    assert!(input.starts_with(&encoded));
}

fn decode_packets<'a>(input: &'a [u8], packets: &[&[u8]]) -> Vec<Result<Frame<'a>, DecodeError>> {
    let (mut frames, mut start, mut end) = (Vec::new(), 0, 0);
    for packet in packets {
        end += packet.len();
        let mut unparsed = &input[start..end];
        while let Some(result) = frame::decode(&mut unparsed).transpose() {
            frames.push(result);
            if result.is_err() {
                return frames;
            }
        }
        start = end - unparsed.len();
    }
    frames
}

fn encode_frame(frame: Frame) -> Vec<u8> {
    let (frame_type, data) = match frame {
        Frame::Response(text) => (frame::RESPONSE, text.to_vec()),
        Frame::Error(text) => (frame::ERROR, text.to_vec()),
        Frame::Message(MessageFrame { timestamp_ns, attempts, id, body }) => (
            frame::MESSAGE,
            [&timestamp_ns.to_be_bytes()[..], &attempts.to_be_bytes(), id, body].concat(),
        ),
    };
    add_length_prefix(&[&frame_type.to_be_bytes()[..], &data].concat())
}
