//! Parses the commands that a client sends.

use crate::bodies::parse_size;
use crate::{Bodies, BodyScanner, Error, ErrorCode, name};

/// Far above the longest valid command line, and equal to Go nsqd's limit.
const MAX_LINE_LEN: usize = 16 * 1024;

/// The maximum sizes, in bytes, of one message and of a command's body.
#[derive(Clone, Copy, Debug)]
pub struct SizeLimits {
    pub max_msg_size: usize,
    pub max_body_size: usize,
}

/// A client command, borrowed from the input. Ids are not decoded, because a command with any 16
/// bytes as its id is well-formed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command<'a> {
    Identify(&'a [u8]),
    Auth(&'a [u8]),
    /// `message` holds exactly one body.
    Pub {
        topic: &'a str,
        message: Bodies<'a>,
    },
    Dpub {
        topic: &'a str,
        delay_ms: u64,
        message: Bodies<'a>,
    },
    Mpub {
        topic: &'a str,
        messages: Bodies<'a>,
    },
    Sub {
        topic: &'a str,
        channel: &'a str,
    },
    Rdy(u64),
    Fin(&'a [u8; 16]),
    Req {
        id: &'a [u8; 16],
        delay_ms: u64,
    },
    Touch(&'a [u8; 16]),
    Cls,
    Nop,
}

/// Parses commands from a connection's input without copying it.
#[derive(Debug)]
pub struct CommandParser {
    limits: SizeLimits,
    mpub: BodyScanner,
}

type ParseResult<'a> = Result<Option<(Command<'a>, usize)>, Error>;

impl CommandParser {
    /// Creates a parser that rejects sizes above `limits`.
    pub fn new(limits: SizeLimits) -> Self {
        Self { limits, mpub: BodyScanner::default() }
    }

    /// Returns the first command of `input` and its length in bytes, or `None` if it is incomplete.
    /// After an error, the connection must be closed.
    #[inline]
    pub fn parse<'a>(&mut self, input: &'a [u8]) -> ParseResult<'a> {
        // Fast path: consumers send mostly FIN, so a well-formed FIN skips tokenization.
        if let Some([b'F', b'I', b'N', b' ', id @ .., b'\n']) = input.first_chunk::<21>()
            && id.iter().fold(true, |is_printable, byte| is_printable & (*byte > b' '))
        {
            return Ok(Some((Command::Fin(id), 21)));
        }
        self.parse_line(input)
    }

    fn parse_line<'a>(&mut self, input: &'a [u8]) -> ParseResult<'a> {
        let Some(end) = memchr::memchr(b'\n', &input[..input.len().min(MAX_LINE_LEN)]) else {
            if input.len() < MAX_LINE_LEN {
                return Ok(None);
            }
            return Err(
                ErrorCode::Invalid.with_cause(format!("command longer than {MAX_LINE_LEN} bytes"))
            );
        };
        let (line, rest) = (&input[..end], &input[end + 1..]);
        let mut tokens = Tokens::new(line.trim_suffix(b"\r"));
        let SizeLimits { max_msg_size, max_body_size } = self.limits;
        let read_message =
            || get_length_prefixed(rest, max_msg_size, ErrorCode::BadMessage, "message");
        let read_body = || get_length_prefixed(rest, max_body_size, ErrorCode::BadBody, "body");

        let parsed = match tokens.command_name {
            b"PUB" => {
                let topic = tokens.parse_topic()?;
                read_message()?.map(|prefixed| {
                    (Command::Pub { topic, message: Bodies(prefixed) }, prefixed.len())
                })
            }
            b"MPUB" => {
                let topic = tokens.parse_topic()?;
                let Some((size_field, rest)) = rest.split_first_chunk() else { return Ok(None) };
                parse_size(size_field, max_body_size, ErrorCode::BadBody, "body")?;
                let messages = self.mpub.scan(rest, self.limits)?;
                messages.map(|messages| (Command::Mpub { topic, messages }, 8 + messages.0.len()))
            }
            b"DPUB" => {
                tokens.require_parameters(2)?;
                let (topic, delay_ms) = (tokens.parse_topic()?, tokens.parse_number()?);
                read_message()?.map(|prefixed| {
                    (Command::Dpub { topic, delay_ms, message: Bodies(prefixed) }, prefixed.len())
                })
            }
            b"IDENTIFY" => {
                read_body()?.map(|prefixed| (Command::Identify(&prefixed[4..]), prefixed.len()))
            }
            b"AUTH" if tokens.rest.is_some() => {
                return Err(tokens.make_invalid_error("takes no parameters"));
            }
            b"AUTH" => read_body()?.map(|prefixed| (Command::Auth(&prefixed[4..]), prefixed.len())),
            _ => Some((tokens.parse_bodyless_command()?, 0)),
        };
        Ok(parsed.map(|(command, body_len)| (command, end + 1 + body_len)))
    }
}

/// Returns a size field together with the bytes that follow it, or `None` if they are incomplete.
fn get_length_prefixed<'a>(
    input: &'a [u8],
    limit: usize,
    code: ErrorCode,
    subject: &str,
) -> Result<Option<&'a [u8]>, Error> {
    let Some(size_field) = input.first_chunk() else { return Ok(None) };
    Ok(input.get(..4 + parse_size(size_field, limit, code, subject)?))
}

/// The tokens of a command line. As in Go nsqd, every space is a separator and extra tokens are
/// ignored.
struct Tokens<'a> {
    command_name: &'a [u8],
    rest: Option<&'a [u8]>,
}

impl<'a> Tokens<'a> {
    fn new(line: &'a [u8]) -> Self {
        let (command_name, rest) = split_token(line);
        Self { command_name, rest }
    }

    fn parse_bodyless_command(&mut self) -> Result<Command<'a>, Error> {
        Ok(match self.command_name {
            b"FIN" => Command::Fin(self.parse_id()?),
            b"RDY" if self.rest.is_none() => Command::Rdy(1),
            b"RDY" => Command::Rdy(self.parse_number()?),
            b"REQ" => Command::Req { id: self.parse_id()?, delay_ms: self.parse_number()? },
            b"TOUCH" => Command::Touch(self.parse_id()?),
            b"SUB" => {
                self.require_parameters(2)?;
                let topic = self.parse_topic()?;
                Command::Sub { topic, channel: self.parse_name(ErrorCode::BadChannel, "channel")? }
            }
            b"CLS" => Command::Cls,
            b"NOP" => Command::Nop,
            command_name => {
                return Err(ErrorCode::Invalid
                    .with_cause("invalid command")
                    .with_sensitive_detail(quote_token(command_name)));
            }
        })
    }

    /// Fails unless `count` parameters remain, so that a missing parameter is reported before an
    /// invalid one.
    fn require_parameters(&self, count: usize) -> Result<(), Error> {
        let found = self.rest.map_or(0, |rest| rest.split(|byte| *byte == b' ').count());
        if found < count { Err(self.make_invalid_error("is missing a parameter")) } else { Ok(()) }
    }

    fn next_token(&mut self) -> Result<&'a [u8], Error> {
        let token;
        (token, self.rest) = split_token(
            self.rest.ok_or_else(|| self.make_invalid_error("is missing a parameter"))?,
        );
        Ok(token)
    }

    fn parse_topic(&mut self) -> Result<&'a str, Error> {
        self.parse_name(ErrorCode::BadTopic, "topic")
    }

    fn parse_name(&mut self, code: ErrorCode, subject: &str) -> Result<&'a str, Error> {
        let token = self.next_token()?;
        name::parse(token).ok_or_else(|| {
            code.with_cause(format!("{subject} name"))
                .with_sensitive_detail(format!("{} is not valid", quote_token(token)))
        })
    }

    fn parse_id(&mut self) -> Result<&'a [u8; 16], Error> {
        self.next_token()?
            .try_into()
            .map_err(|_| self.make_invalid_error("requires a message id of 16 bytes"))
    }

    fn parse_number(&mut self) -> Result<u64, Error> {
        let token = self.next_token()?;
        if !token.iter().all(u8::is_ascii_digit) {
            return Err(self
                .make_invalid_error("requires a non-negative integer, received")
                .with_sensitive_detail(quote_token(token)));
        }
        let digits = token.iter().map(|digit| u64::from(digit - b'0'));
        Ok(digits.fold(0, |number: u64, digit| number.saturating_mul(10).saturating_add(digit)))
    }

    #[cold]
    fn make_invalid_error(&self, reason: &str) -> Error {
        ErrorCode::Invalid.with_cause(format!("{} {reason}", self.command_name.escape_ascii()))
    }
}

fn split_token(text: &[u8]) -> (&[u8], Option<&[u8]>) {
    match text.iter().position(|byte| *byte == b' ') {
        Some(space) => (&text[..space], Some(&text[space + 1..])),
        None => (text, None),
    }
}

/// Truncates and escapes client input for an error frame.
fn quote_token(token: &[u8]) -> String {
    format!("\"{}\"", token[..token.len().min(2 * name::MAX_LEN)].escape_ascii())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_parser() -> CommandParser {
        CommandParser::new(SizeLimits { max_msg_size: 10, max_body_size: 25 })
    }

    #[test]
    fn parses_a_command_only_when_it_is_complete() {
        let id = b"0123456789abcdef";
        let cases: [(&[u8], Command); 8] = [
            (b"FIN 0123456789abcdef\n", Command::Fin(id)),
            (b"FIN 0123456789abcdef\r\n", Command::Fin(id)),
            (
                b"REQ 0123456789abcdef 99999999999999999999\n",
                Command::Req { id, delay_ms: u64::MAX },
            ),
            (b"RDY\n", Command::Rdy(1)),
            (b"SUB a b surplus\n", Command::Sub { topic: "a", channel: "b" }),
            (b"IDENTIFY\n\0\0\0\x02{}", Command::Identify(b"{}")),
            (b"PUB a\n\0\0\0\x01\n", Command::Pub { topic: "a", message: Bodies(b"\0\0\0\x01\n") }),
            (
                b"MPUB a\n\0\0\0\x02\0\0\0\x02\0\0\0\x01x\0\0\0\x01y",
                Command::Mpub { topic: "a", messages: Bodies(b"\0\0\0\x01x\0\0\0\x01y") },
            ),
        ];
        let mut parser = create_parser();
        for (input, command) in cases {
            for len in 0..input.len() {
                assert_eq!(parser.parse(&input[..len]), Ok(None));
            }
            assert_eq!(parser.parse(input), Ok(Some((command, input.len()))));
        }
    }

    #[test]
    fn rejects_invalid_input_before_it_is_complete() {
        let understated =
            b"MPUB a\n\0\0\0\x01\0\0\0\x03\0\0\0\x0a0123456789\0\0\0\x0a0123456789\0\0\0\x0a";
        let cases: [(&[u8], ErrorCode); 7] = [
            (b"FIN 0123\nFIN 456789a\n", ErrorCode::Invalid),
            (b"SUB a!\n", ErrorCode::Invalid),
            (b"SUB a b!\n", ErrorCode::BadChannel),
            (b"PUB a\n\0\0\0\x0b", ErrorCode::BadMessage),
            (b"MPUB a\n\0\0\0\x09\x7f\0\0\0", ErrorCode::BadBody),
            (understated, ErrorCode::BadBody),
            (&[b'x'; MAX_LINE_LEN], ErrorCode::Invalid),
        ];
        for (input, code) in cases {
            assert_eq!(create_parser().parse(input).map_err(|error| error.code), Err(code));
        }
    }
}
