//! The Prometheus text encoder, and the process metrics that every program exports.

mod encoder;
mod labels;
mod process;
mod text;

pub use encoder::MetricsEncoder;
pub use labels::Labels;
pub use process::read_resident_bytes;
