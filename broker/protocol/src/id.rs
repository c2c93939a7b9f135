//! Message ids and their hexadecimal encoding.

use std::fmt;

/// A message's id: 64 bits, sent as 16 lower-case hex digits.
///
/// Every delivery writes one and every FIN reads one, so both directions convert eight digits at
/// a time in a register.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct MessageId(pub u64);

const EACH_BYTE: u64 = 0x0101_0101_0101_0101;

impl MessageId {
    /// Returns the id as it is sent.
    #[inline]
    pub fn to_hex(self) -> [u8; 16] {
        let (high, low) = (encode_digits((self.0 >> 32) as u32), encode_digits(self.0 as u32));
        (u128::from(high) << 64 | u128::from(low)).to_be_bytes()
    }

    /// Parses an id. Returns `None` unless `text` is 16 lower-case hex digits.
    #[inline]
    pub fn from_hex(text: &[u8; 16]) -> Option<Self> {
        let all_digits = u128::from_be_bytes(*text);
        let id =
            Self(decode_digits((all_digits >> 64) as u64) << 32 | decode_digits(all_digits as u64));
        (id.to_hex() == *text).then_some(id)
    }
}

#[inline]
fn encode_digits(value: u32) -> u64 {
    let mut nibbles = u64::from(value);
    nibbles = (nibbles | nibbles << 16) & 0x0000_ffff_0000_ffff;
    nibbles = (nibbles | nibbles << 8) & 0x00ff_00ff_00ff_00ff;
    nibbles = (nibbles | nibbles << 4) & (0x0f * EACH_BYTE);
    let letters = ((nibbles + 6 * EACH_BYTE) >> 4) & EACH_BYTE;
    nibbles + u64::from(b'0') * EACH_BYTE + letters * u64::from(b'a' - b'9' - 1)
}

#[inline]
fn decode_digits(digits: u64) -> u64 {
    let letters = (digits >> 6) & EACH_BYTE;
    let mut packed = ((digits & (0x0f * EACH_BYTE)) + letters * 9) & (0x0f * EACH_BYTE);
    packed = (packed | packed >> 4) & 0x00ff_00ff_00ff_00ff;
    packed = (packed | packed >> 8) & 0x0000_ffff_0000_ffff;
    (packed | packed >> 16) & 0xffff_ffff
}

impl fmt::Display for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hex_encoding_matches_std_fmt() {
        for step in 0..10_000u64 {
            let id = MessageId(step.wrapping_mul(0x9e37_79b9_7f4a_7c15));
            assert_eq!(id.to_hex(), id.to_string().as_bytes());
            assert_eq!(MessageId::from_hex(&id.to_hex()), Some(id));
        }
    }

    #[test]
    fn from_hex_accepts_only_lower_case_hex() {
        for (index, byte) in (0..16).flat_map(|index| (0..=255u8).map(move |byte| (index, byte))) {
            let mut text = *b"0123456789abcdef";
            text[index] = byte;
            let is_digit = matches!(byte, b'0'..=b'9' | b'a'..=b'f');
            assert_eq!(MessageId::from_hex(&text).is_some(), is_digit);
        }
    }
}
