//! Logging to standard error, with a level that can change at run time.

use std::fmt::{self, Write as _};
use std::io::Write as _;

use parking_lot::Mutex;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Metadata, Subscriber, span};
use tracing_subscriber::fmt::format::{DefaultFields, FormatFields, Writer};
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};

use crate::config::LogLevel;

static LEVEL: Mutex<LogLevel> = Mutex::new(LogLevel::Info);

impl From<LogLevel> for LevelFilter {
    fn from(level: LogLevel) -> Self {
        match level {
            LogLevel::Debug => Self::DEBUG,
            LogLevel::Info => Self::INFO,
            LogLevel::Warn => Self::WARN,
            LogLevel::Error | LogLevel::Fatal => Self::ERROR,
        }
    }
}

/// Writes events and ignores spans. The broker has none, and the span registry of
/// `tracing_subscriber` would be 5% of its idle memory.
struct StderrSubscriber;

impl Subscriber for StderrSubscriber {
    /// `tracing` caches the result for each call site, until [`set_level`] clears that cache.
    fn enabled(&self, metadata: &Metadata) -> bool {
        // Log only our own crates, because dependencies would log URLs that contain passwords.
        metadata.target().starts_with("nsq") && *metadata.level() <= LevelFilter::from(get_level())
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(get_level().into())
    }

    fn event(&self, event: &Event) {
        if let Ok(line) = format_event(event) {
            // A closed standard error must not stop the broker.
            _ = std::io::stderr().write_all(line.as_bytes());
        }
    }

    fn new_span(&self, _: &span::Attributes) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}

/// Returns a line with the current time, and the level and the fields of `event`.
fn format_event(event: &Event) -> Result<String, fmt::Error> {
    let mut line = String::new();
    SystemTime.format_time(&mut Writer::new(&mut line))?;
    write!(line, " {:>5} ", event.metadata().level().as_str())?;
    DefaultFields::new().format_fields(Writer::new(&mut line), event)?;
    Ok(line + "\n")
}

/// Installs the global subscriber. Panics if there already is one.
pub fn init(level: LogLevel) {
    set_level(level);
    tracing::subscriber::set_global_default(StderrSubscriber)
        .expect("logging is initialized twice");
}

/// Returns the current level.
pub(crate) fn get_level() -> LogLevel {
    *LEVEL.lock()
}

/// Changes the level.
pub(crate) fn set_level(level: LogLevel) {
    *LEVEL.lock() = level;
    tracing::callsite::rebuild_interest_cache();
}
