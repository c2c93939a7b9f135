//! NSQ's TCP wire format, version 2.

mod bodies;
mod command;
mod compression;
mod error;
pub mod frame;
mod id;
mod identify;
pub mod name;

pub use bodies::{Bodies, BodyScanner};
pub use command::{Command, CommandParser, SizeLimits};
pub use compression::{CompressedStream, Compression};
pub use error::{Error, ErrorCode};
pub use id::MessageId;
pub use identify::{Identify, IdentifyResponse};

/// The first four bytes that a client sends.
pub const MAGIC: &[u8; 4] = b"  V2";

/// The NSQ release that this implementation is compatible with. Clients enable features by it.
pub const NSQ_VERSION: &str = "1.3.0";

/// The TCP port on which brokers accept links from other brokers and from discovery.
pub const LINK_PORT: u16 = 4153;
