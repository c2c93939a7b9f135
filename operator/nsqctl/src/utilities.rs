//! NSQ's utilities, compatible with the flags and output of the Go programs.

mod json_filter;
mod line_reader;
mod pool;
pub mod publish;
pub mod relay;
pub mod stat;
mod subscription;
pub mod tail;
pub mod to_file;
pub mod to_http;
