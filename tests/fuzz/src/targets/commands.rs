//! The input is a client's byte stream. It parses to the same commands however it is split into
//! packets, and each command survives an encode and parse round trip.

use nsq_protocol::{Bodies, Command, CommandParser, Error, SizeLimits, name};

use crate::broker::{MAX_BODY_SIZE, MAX_MSG_SIZE};
use crate::input::{add_length_prefix, split_packets};

const LIMITS: SizeLimits = SizeLimits { max_msg_size: MAX_MSG_SIZE, max_body_size: MAX_BODY_SIZE };

/// Panics if parsing `input` depends on packet boundaries, or a round trip alters a command.
pub fn check(input: &[u8]) {
    let expected = parse_packets(input, &[input]);
    assert_eq!(parse_packets(input, &split_packets(input)), expected);
    for command in expected.into_iter().flatten() {
        let encoded = encode_command(command);
        assert_eq!(parse_packets(&encoded, &[&encoded]), [Ok(command)]);
    }
}

fn parse_packets<'a>(input: &'a [u8], packets: &[&[u8]]) -> Vec<Result<Command<'a>, Error>> {
    let (mut parser, mut commands) = (CommandParser::new(LIMITS), Vec::new());
    let (mut start, mut end) = (0, 0);
    for packet in packets {
        end += packet.len();
        while let Some(parsed) = parser.parse(&input[start..end]).transpose() {
            commands.push(parsed.clone().map(|(command, _)| command));
            let Ok((_, len)) = parsed else { return commands };
            start += len;
        }
    }
    commands
}

fn encode_command(command: Command) -> Vec<u8> {
    let encode_line = |words: &[&[u8]]| [words.join(&b' '), b" \n".to_vec()].concat();
    let encode_name = |name: &str| name::is_valid(name).then(|| name.as_bytes().to_vec()).unwrap();
    let encode_number = |number: u64| number.to_string().into_bytes();
    let encode_bodies = |bodies: Bodies| -> Vec<u8> {
        assert!({ bodies }.all(|body| (1..=MAX_MSG_SIZE).contains(&body.len())));
        assert!(bodies.map(<[u8]>::len).sum::<usize>() <= MAX_BODY_SIZE);
        bodies.flat_map(add_length_prefix).collect()
    };
    let (line, payload) = match command {
        Command::Identify(body) => (b"IDENTIFY\n".to_vec(), add_length_prefix(body)),
        Command::Auth(body) => (b"AUTH\n".to_vec(), add_length_prefix(body)),
        Command::Pub { topic, message } => {
            (encode_line(&[b"PUB", &encode_name(topic)]), encode_bodies(message))
        }
        Command::Dpub { topic, delay_ms, message } => (
            encode_line(&[b"DPUB", &encode_name(topic), &encode_number(delay_ms)]),
            encode_bodies(message),
        ),
        Command::Mpub { topic, messages } => {
            let sizes = [1, messages.count() as u32].map(u32::to_be_bytes).concat();
            (
                encode_line(&[b"MPUB", &encode_name(topic)]),
                [sizes, encode_bodies(messages)].concat(),
            )
        }
        Command::Sub { topic, channel } => {
            (encode_line(&[b"SUB", &encode_name(topic), &encode_name(channel)]), vec![])
        }
        Command::Rdy(count) => (encode_line(&[b"RDY", &encode_number(count)]), vec![]),
        Command::Fin(id) => (encode_line(&[b"FIN", id]), vec![]),
        Command::Req { id, delay_ms } => {
            (encode_line(&[b"REQ", id, &encode_number(delay_ms)]), vec![])
        }
        Command::Touch(id) => (encode_line(&[b"TOUCH", id]), vec![]),
        Command::Cls => (encode_line(&[b"CLS"]), vec![]),
        Command::Nop => (encode_line(&[b"NOP"]), vec![]),
    };
    [line, payload].concat()
}
