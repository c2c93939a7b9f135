//! Decodes the frames that a broker sends, without allocating or copying.

use super::{ERROR, MESSAGE, MESSAGE_HEADER_LEN, RESPONSE};

/// A decoded frame, borrowed from the input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame<'a> {
    /// A response, such as [`OK`](super::OK) or [`HEARTBEAT`](super::HEARTBEAT).
    Response(&'a [u8]),
    /// An error code, followed by its description.
    Error(&'a [u8]),
    /// A delivered message.
    Message(MessageFrame<'a>),
}

/// The fields of a message frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MessageFrame<'a> {
    /// The publish time, in Unix nanoseconds.
    pub timestamp_ns: u64,
    /// The number of deliveries, including this one.
    pub attempts: u16,
    /// The id to send in FIN, REQ and TOUCH.
    pub id: &'a [u8; 16],
    /// The body as published.
    pub body: &'a [u8],
}

/// An invalid frame header. The stream cannot be decoded past it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    /// The type field is not that of a response, an error or a message.
    #[error("invalid frame type {0}: expected 0 (response), 1 (error) or 2 (message)")]
    UnknownType(u32),
    /// The size field is too small for the fixed fields of the frame's type.
    #[error("invalid frame size {size}: its type requires at least {min_size} bytes")]
    TooShort { size: usize, min_size: usize },
}

/// The validated size and type fields that start every frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FrameHeader {
    frame_type: u32,
    frame_len: usize,
}

impl FrameHeader {
    /// The length of the size and type fields, in bytes.
    pub const LEN: usize = 8;

    /// Validates the first bytes of a frame.
    #[inline]
    pub fn parse(bytes: &[u8; Self::LEN]) -> Result<Self, DecodeError> {
        let fields = u64::from_be_bytes(*bytes);
        let (size, frame_type) = ((fields >> 32) as usize, fields as u32);
        // The size field does not count its own four bytes.
        let min_size = match frame_type {
            RESPONSE | ERROR => Self::LEN - 4,
            MESSAGE => MESSAGE_HEADER_LEN - 4,
            _ => return Err(DecodeError::UnknownType(frame_type)),
        };
        if size < min_size {
            return Err(DecodeError::TooShort { size, min_size });
        }
        Ok(Self { frame_type, frame_len: size.saturating_add(4) })
    }

    /// Returns the length of the complete frame, including this header.
    #[inline]
    pub fn frame_len(self) -> usize {
        self.frame_len
    }

    /// Returns the length of the message body, or `None` if the frame is not a message.
    #[inline]
    pub fn body_len(self) -> Option<usize> {
        (self.frame_type == MESSAGE).then(|| self.frame_len - MESSAGE_HEADER_LEN)
    }
}

/// Removes the first frame from `input` and returns it.
///
/// Returns `None`, and leaves `input` unchanged, until the frame is complete.
#[inline]
pub fn decode<'a>(input: &mut &'a [u8]) -> Result<Option<Frame<'a>>, DecodeError> {
    let Some(header) = input.first_chunk() else { return Ok(None) };
    let header = FrameHeader::parse(header)?;
    let Some(frame) = input.split_off(..header.frame_len) else { return Ok(None) };
    let data = &frame[FrameHeader::LEN..];
    Ok(match header.frame_type {
        RESPONSE => Some(Frame::Response(data)),
        ERROR => Some(Frame::Error(data)),
        _ => Some(Frame::Message(split_message(data).expect("the header's size was validated"))),
    })
}

#[inline]
fn split_message(data: &[u8]) -> Option<MessageFrame<'_>> {
    let (timestamp, data) = data.split_first_chunk()?;
    let (attempts, data) = data.split_first_chunk()?;
    let (id, body) = data.split_first_chunk()?;
    let (timestamp_ns, attempts) = (u64::from_be_bytes(*timestamp), u16::from_be_bytes(*attempts));
    Some(MessageFrame { timestamp_ns, attempts, id, body })
}

#[cfg(test)]
mod tests {
    use super::*;

    const MESSAGE_FRAME: &[u8] =
        b"\0\0\0\x20\0\0\0\x02\0\0\0\0\0\0\x01\x02\0\x030123456789abcdefhi";

    #[test]
    fn decodes_a_frame_only_when_it_is_complete() {
        let message =
            MessageFrame { timestamp_ns: 258, attempts: 3, id: b"0123456789abcdef", body: b"hi" };
        let cases: [(&[u8], Frame); 4] = [
            (b"\0\0\0\x06\0\0\0\0OK", Frame::Response(b"OK")),
            (b"\0\0\0\x04\0\0\0\0", Frame::Response(b"")),
            (b"\0\0\0\x0d\0\0\0\x01E_INVALID", Frame::Error(b"E_INVALID")),
            (MESSAGE_FRAME, Frame::Message(message)),
        ];
        for (bytes, expected) in cases {
            for len in 0..bytes.len() {
                let mut input = &bytes[..len];
                assert_eq!((decode(&mut input), input.len()), (Ok(None), len));
            }
            let stream = [bytes, b"next"].concat();
            let mut input = &stream[..];
            assert_eq!((decode(&mut input), input), (Ok(Some(expected)), &b"next"[..]));
        }
    }

    #[test]
    fn rejects_an_invalid_header_before_the_data_arrives() {
        for (header, expected) in [
            (b"\0\0\0\x06\0\0\0\x03", DecodeError::UnknownType(3)),
            (b"\0\0\0\x03\0\0\0\0", DecodeError::TooShort { size: 3, min_size: 4 }),
            (b"\0\0\0\x1d\0\0\0\x02", DecodeError::TooShort { size: 29, min_size: 30 }),
        ] {
            assert_eq!(decode(&mut &header[..]), Err(expected));
        }
    }

    #[test]
    fn header_reports_frame_and_body_lengths() {
        let header = FrameHeader::parse(MESSAGE_FRAME.first_chunk().unwrap()).unwrap();
        assert_eq!((header.frame_len(), header.body_len()), (36, Some(2)));
        assert_eq!(FrameHeader::parse(b"\0\0\0\x06\0\0\0\0").unwrap().body_len(), None);
    }
}
