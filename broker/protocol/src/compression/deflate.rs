//! A raw deflate stream, with a sync flush after every block.

use std::io;

use flate2::{Compress, Decompress, FlushCompress, FlushDecompress, Status};

use super::{BLOCK_BYTES, Codec, make_corruption_error};

/// An upper bound on the bytes that a flush adds to an incompressible block.
const OVERHEAD_BYTES: usize = 256;

/// The deflate codec of one connection.
pub struct Deflate {
    encoder: Compress,
    decoder: Decompress,
    has_ended: bool,
}

impl Deflate {
    /// Creates a codec that compresses at `level`.
    pub fn new(level: u32) -> Self {
        let encoder = Compress::new(flate2::Compression::new(level), false);
        Self { encoder, decoder: Decompress::new(false), has_ended: false }
    }
}

impl Codec for Deflate {
    fn encode(&mut self, mut block: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
        loop {
            out.reserve(block.len() + OVERHEAD_BYTES);
            let before = self.encoder.total_in();
            self.encoder.compress_vec(block, out, FlushCompress::Sync)?;
            block = &block[(self.encoder.total_in() - before) as usize..];
            // The flush is complete only if the output has spare capacity.
            if block.is_empty() && out.len() < out.capacity() {
                return Ok(());
            }
        }
    }

    fn decode(&mut self, input: &[u8], out: &mut Vec<u8>) -> io::Result<usize> {
        if self.has_ended {
            return if input.is_empty() {
                Ok(0)
            } else {
                Err(make_corruption_error("data after the end of the deflate stream"))
            };
        }
        out.reserve(BLOCK_BYTES);
        let before = self.decoder.total_in();
        let status = self.decoder.decompress_vec(input, out, FlushDecompress::None);
        self.has_ended = status.map_err(make_corruption_error)? == Status::StreamEnd;
        Ok((self.decoder.total_in() - before) as usize)
    }
}
