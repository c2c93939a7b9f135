//! Go's command-line flag syntax for clap: `-flag`, `-flag=false`, and Go's integers and durations.
//! Also formats and redacts the errors that a program prints.
//!
//! Pass a command through [`allow_boolean_values`], and its arguments through [`normalize_args`].

mod args;
mod error_chain;
mod redact;
mod values;

pub use args::{allow_boolean_values, normalize_args};
pub use error_chain::format_error_chain;
pub use redact::{redact_address, redact_error};
pub use values::{parse_boolean, parse_duration, parse_integer};
