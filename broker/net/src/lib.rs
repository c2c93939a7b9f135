//! Listening sockets, DNS resolution and TLS credentials, shared by every program.

mod connection_set;
mod credentials;
mod pem;
mod role;
mod socket;

pub use connection_set::ConnectionSet;
pub use credentials::{Credentials, create_crypto_provider};
pub use pem::{read_certificates, read_private_key};
pub use role::Role;
pub use socket::{SocketAddrs, accept, accept_with_retry, listen, resolve};
