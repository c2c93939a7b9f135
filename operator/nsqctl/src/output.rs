//! Writes to standard output and standard error. Untrusted text is escaped before it reaches a
//! terminal.

use std::fmt::{self, Write as _};
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::time::{Duration, Instant};

use anyhow::Context;
pub use nsq_diagnosis::format_count;
use serde::Serialize;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::debug_fn;
use tracing_subscriber::prelude::*;

use crate::error::CliError;

/// Writes `text` to standard output on another thread, so that a slow reader delays neither
/// heartbeats nor signals.
pub async fn print(text: impl AsRef<[u8]> + Send + 'static) -> anyhow::Result<()> {
    let write = move || {
        let mut stdout = io::stdout().lock();
        stdout.write_all(text.as_ref()).and_then(|()| stdout.flush())
    };
    match tokio::task::spawn_blocking(write).await? {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(CliError::ClosedPipe.into()),
        written => written.context("cannot write to standard output"),
    }
}

/// Writes `text` to standard error. Unlike `eprint!`, it does not panic if that is closed.
pub fn print_stderr(text: fmt::Arguments) {
    let _ = io::stderr().write_all(text.to_string().as_bytes());
}

/// Sends this workspace's log events at `level` and above to standard error.
pub fn init_logging(level: LevelFilter) {
    let fields =
        debug_fn(|line, _, value| line.write_str(&escape_for_terminal(format!("{value:?}"))));
    let log = tracing_subscriber::fmt::layer().with_target(false).fmt_fields(fields);
    // Libraries would log URLs with their passwords, and requests with their tokens.
    let filter = Targets::new().with_target("nsq", level);
    let log = log.with_writer(io::stderr).log_internal_errors(false);
    tracing_subscriber::registry().with(filter).with(log).init();
}

/// Returns whether `character` is a control character or a bidirectional override.
fn is_terminal_control(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Converts `bytes` to text, escaping control characters and invalid UTF-8.
pub fn escape_for_terminal(bytes: impl AsRef<[u8]>) -> String {
    let mut text = String::new();
    for chunk in bytes.as_ref().utf8_chunks() {
        for character in chunk.valid().chars() {
            match is_terminal_control(character) {
                true => text.extend(character.escape_default()),
                false => text.push(character),
            }
        }
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text
}

/// Serializes `value` as one line of JSON, with control characters escaped.
pub fn format_json_line(value: &impl Serialize) -> String {
    let mut line = String::new();
    for character in serde_json::to_string(value).expect("keys are strings").chars() {
        match is_terminal_control(character) {
            true => _ = write!(line, "\\u{:04x}", u32::from(character)),
            false => line.push(character),
        }
    }
    line + "\n"
}

/// Formats `rows` as a table under `headings`. Numeric columns are right-aligned.
pub fn format_table<const N: usize>(headings: [&str; N], rows: Vec<[String; N]>) -> String {
    let is_numeric: [bool; N] = std::array::from_fn(|column| {
        rows.iter().all(|row| row[column].bytes().all(|byte| byte.is_ascii_digit()))
    });
    let mut lines = vec![headings.map(String::from)];
    lines.extend(rows.into_iter().map(|row| row.map(escape_for_terminal)));
    let widths: [usize; N] = std::array::from_fn(|column| {
        lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0)
    });
    let render = |cells: &[String; N]| {
        let pad = |column: usize| match (&cells[column], widths[column]) {
            (cell, width) if is_numeric[column] => format!("{cell:>width$}  "),
            (cell, width) => format!("{cell:width$}  "),
        };
        format!("{}\n", (0..N).map(pad).collect::<String>().trim_end())
    };
    lines.iter().map(render).collect()
}

/// A status line on a terminal. It appears after one second, and is erased on drop.
pub struct Progress {
    next_update_time: Option<Instant>,
    is_shown: bool,
}

impl Progress {
    /// Creates a status line, which stays hidden unless standard error is a terminal.
    pub fn new() -> Self {
        let next_update_time =
            io::stderr().is_terminal().then(|| Instant::now() + Duration::from_secs(1));
        Self { next_update_time, is_shown: false }
    }

    /// Updates the line, at most five times a second.
    pub fn show(&mut self, state: fmt::Arguments) {
        if let Some(next_update_time) = self
            .next_update_time
            .as_mut()
            .filter(|next_update_time| **next_update_time <= Instant::now())
        {
            *next_update_time = Instant::now() + Duration::from_millis(200);
            self.is_shown = true;
            print_stderr(format_args!("\x1b[K{state}\r"));
        }
    }

    /// Erases the line.
    pub fn hide(&mut self) {
        if std::mem::take(&mut self.is_shown) {
            print_stderr(format_args!("\x1b[K"));
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.hide();
    }
}

/// Prints `warning` and, unless `is_confirmed`, fails unless the user types `y` or `yes`.
pub async fn confirm(warning: &str, is_confirmed: bool) -> anyhow::Result<()> {
    print_stderr(format_args!("{warning}\n"));
    if is_confirmed {
        return Ok(());
    }
    if !io::stdin().is_terminal() {
        return Err(CliError::Unconfirmed(
            "standard input is not a terminal; pass --yes to confirm",
        )
        .into());
    }
    print_stderr(format_args!("Continue? [y/N] "));
    let answer = tokio::task::spawn_blocking(|| io::stdin().lines().next()).await?;
    match answer.transpose()?.unwrap_or_default().trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(CliError::Unconfirmed("not confirmed; nothing was changed").into()),
    }
}
