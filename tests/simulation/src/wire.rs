//! The parts of the NSQ protocol and of the message bodies that producers and consumers share.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt};

pub const RESPONSE_FRAME: u32 = 0;
pub const MESSAGE_FRAME: u32 = 2;

/// Returns the text that varies the size of the body of the message `number`.
pub fn build_padding(number: u64) -> String {
    number.to_string().repeat(number as usize % 30)
}

/// Prepends the length of `bytes`.
pub fn add_length_prefix(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

/// Reads one frame and returns its type and data.
pub async fn read_frame(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<(u32, Vec<u8>)> {
    let (size, frame_type) = (stream.read_u32().await?, stream.read_u32().await?);
    let mut data = vec![0; size as usize - 4];
    stream.read_exact(&mut data).await?;
    Ok((frame_type, data))
}
