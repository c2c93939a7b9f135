//! The input is a replication stream, as it is and with a valid frame prefix before each of its
//! parts. It decodes to the same frames however it is split into packets, and those frames survive
//! another encoding. The stored index of digests has the same encoding.

use std::fmt::Debug;

use bytes::{Bytes, BytesMut};
use nsq_mirror::IndexEntry;
use nsq_mirror::frame::{FollowerFrame, LeaderFrame, decode_frame, encode_frame_head};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::input::{split_packets, split_parts};

/// Panics if decoding `input` depends on packet boundaries, or alters a value.
pub fn check(input: &[u8]) {
    let mut framed_input = Vec::new();
    split_parts(input).into_iter().for_each(|part| encode_frame(&(), part, &mut framed_input));
    for stream in [input, &framed_input] {
        check_stream::<LeaderFrame>(stream);
        check_stream::<FollowerFrame>(stream);
        check_stream::<Vec<IndexEntry>>(stream);
    }
}

fn encode_frame(header: &impl Serialize, data: &[u8], output: &mut Vec<u8>) {
    output.extend(encode_frame_head(header, data).iter().chain(data));
}

fn check_stream<T: Debug + DeserializeOwned + PartialEq + Serialize>(stream: &[u8]) {
    let frames = decode_packets::<T>(&[stream]);
    assert_eq!(decode_packets::<T>(&split_packets(stream)), frames);
    let mut encoded = Vec::new();
    frames.iter().for_each(|(header, data)| encode_frame(header, data, &mut encoded));
    assert_eq!(decode_packets::<T>(&[&encoded]), frames);
}

/// Returns the frames before the first invalid one.
fn decode_packets<T: DeserializeOwned>(packets: &[&[u8]]) -> Vec<(T, Bytes)> {
    let (mut frames, mut buffer) = (Vec::new(), BytesMut::new());
    for packet in packets {
        buffer.extend_from_slice(packet);
        while let Some(result) = decode_frame(&mut buffer).transpose() {
            let Ok(frame) = result else { return frames };
            frames.push(frame);
        }
    }
    frames
}
