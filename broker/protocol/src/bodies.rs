//! Length-prefixed message bodies, and the validation of an MPUB's body.

use crate::{Error, ErrorCode, SizeLimits};

/// A sequence of message bodies, each prefixed with its four-byte big-endian length. MPUB and the
/// log share this layout.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Bodies<'a>(pub &'a [u8]);

impl<'a> Bodies<'a> {
    /// Checks that `encoded` is a sequence of complete bodies of 1 to `max_msg_size` bytes each.
    pub fn parse(encoded: &'a [u8], max_msg_size: usize) -> Result<Self, Error> {
        let mut rest = encoded;
        while !rest.is_empty() {
            let encoded_len = parse_encoded_len(rest, max_msg_size)?;
            rest = encoded_len.and_then(|len| rest.get(len..)).ok_or_else(|| {
                let len = rest.len();
                let cause = format!("the last {len} bytes are not a length-prefixed message");
                ErrorCode::BadMessage.with_cause(cause)
            })?;
        }
        Ok(Self(encoded))
    }

    /// Appends `body` to `out`, prefixed with its length.
    #[inline]
    pub fn push(out: &mut Vec<u8>, body: &[u8]) {
        out.extend_from_slice(&(body.len() as u32).to_be_bytes());
        out.extend_from_slice(body);
    }

    /// Splits off the first `count` bodies, or all of them if there are fewer.
    pub fn split_at(self, count: usize) -> (Self, Self) {
        let mut rest = self;
        rest.by_ref().take(count).for_each(drop);
        (Self(&self.0[..self.0.len() - rest.0.len()]), rest)
    }
}

impl<'a> Iterator for Bodies<'a> {
    type Item = &'a [u8];

    #[inline]
    fn next(&mut self) -> Option<&'a [u8]> {
        let (len, rest) = self.0.split_first_chunk()?;
        let (body, rest) = rest.split_at_checked(u32::from_be_bytes(*len) as usize)?;
        self.0 = rest;
        Some(body)
    }
}

/// Validates an MPUB's body incrementally, reading each length prefix only once.
#[derive(Debug, Default)]
pub struct BodyScanner {
    checked_bytes: usize,
    checked_bodies: usize,
}

impl BodyScanner {
    /// Returns the bodies once `input`, which starts at the message count, contains all of them.
    /// They occupy `input` after the four-byte count. On `None`, call again with a longer `input`.
    pub fn scan<'a>(
        &mut self,
        input: &'a [u8],
        limits: SizeLimits,
    ) -> Result<Option<Bodies<'a>>, Error> {
        let Some((count, input)) = input.split_first_chunk() else { return Ok(None) };
        let count = i32::from_be_bytes(*count);
        let max_count = limits.max_body_size.saturating_sub(4) / 5;
        let count = usize::try_from(count)
            .ok()
            .filter(|count| (1..=max_count).contains(count))
            .ok_or_else(|| {
                ErrorCode::BadBody.with_cause(format!(
                    "invalid MPUB message count {count}: expected 1 to {max_count}"
                ))
            })?;

        while self.checked_bodies < count {
            let rest = input.get(self.checked_bytes..).unwrap_or_default();
            let Some(len) = parse_encoded_len(rest, limits.max_msg_size)? else { return Ok(None) };
            self.checked_bytes += len;
            self.checked_bodies += 1;
            // Clients disagree on whether length prefixes count toward the size, so exclude them.
            if self.checked_bytes - 4 * self.checked_bodies > limits.max_body_size {
                let limit = limits.max_body_size;
                return Err(ErrorCode::BadBody
                    .with_cause(format!("MPUB body exceeds the limit of {limit} bytes")));
            }
        }
        let bodies = input.get(..self.checked_bytes).map(Bodies);
        if bodies.is_some() {
            *self = Self::default();
        }
        Ok(bodies)
    }
}

/// Returns the length of the first body of `input` with its prefix, or `None` if the prefix is incomplete.
#[inline]
fn parse_encoded_len(input: &[u8], max_msg_size: usize) -> Result<Option<usize>, Error> {
    let Some(prefix) = input.first_chunk() else { return Ok(None) };
    Ok(Some(4 + parse_size(prefix, max_msg_size, ErrorCode::BadMessage, "message")?))
}

/// Parses the size field of `subject`. Fails with `code` unless it is from 1 to `limit`.
#[inline]
pub(crate) fn parse_size(
    bytes: &[u8; 4],
    limit: usize,
    code: ErrorCode,
    subject: &str,
) -> Result<usize, Error> {
    let size = i32::from_be_bytes(*bytes);
    match usize::try_from(size) {
        Ok(size) if size > limit => {
            Err(code.with_cause(format!("{subject} too big {size} > {limit}")))
        }
        Ok(size) if size > 0 => Ok(size),
        _ => Err(code.with_cause(format!("invalid {subject} size {size}"))),
    }
}
