//! Loads and validates the options from the command line and the config file.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use clap::error::ErrorKind;
use clap::{Arg, ArgAction, Command, CommandFactory, FromArgMatches};
use toml::Value;

use super::{AuthServer, Options, TlsRequired, TlsVersion, ignored, read_text};

/// Go nsqd treats an empty value of these flags as unset, and templates rely on that.
const UNSET_IF_EMPTY: &[&str] = &[
    "broadcast-address",
    "config",
    "data-path",
    "lookupd-tcp-address",
    "statsd-address",
    "tls-cert",
    "tls-client-auth-policy",
    "tls-key",
    "tls-min-version",
    "tls-root-ca-file",
];

impl Options {
    /// Parses `args`, which exclude the program name. Also returns the warnings to log.
    pub fn load(
        args: impl IntoIterator<Item = OsString>,
    ) -> Result<(Self, Vec<String>), clap::Error> {
        let to_clap_error = |error: anyhow::Error| {
            clap::Error::raw(ErrorKind::ValueValidation, format!("{error:#}\n"))
        };
        let mut warnings = Vec::new();
        let command = create_command();
        let command_line = nsq_flags::normalize_args(&command, args);
        let config =
            command_line.iter().rev().find_map(|argument| get_flag_value("config", argument));
        let mut arguments = match config.filter(|path| !path.is_empty()).map(Path::new) {
            Some(path) => read_config_file(path, &command, &command_line, &mut warnings)
                .with_context(|| format!("in the config file {}", path.display()))
                .map_err(to_clap_error)?,
            None => Vec::new(),
        };
        arguments.extend(command_line);
        arguments.retain(|argument| !is_unset(argument));

        let ignored = command.get_arguments().filter(|arg| {
            arg.get_help_heading() == Some(ignored::HEADING) && is_given(arg, &arguments)
        });
        warnings.extend(ignored.filter_map(|arg| {
            Some(format!("--{} has no effect. {}", arg.get_long()?, arg.get_help()?))
        }));
        let matches = command.try_get_matches_from(arguments).map_err(nsq_flags::redact_error)?;
        let options = Self::from_arg_matches(&matches)?;
        options.validate(&mut warnings).map_err(to_clap_error)?;
        Ok((options, warnings))
    }

    /// Validates the combination of options.
    fn validate(&self, warnings: &mut Vec<String>) -> anyhow::Result<()> {
        ensure!(
            self.tls.tls_cert.is_some() || self.tls.required() == TlsRequired::Nowhere,
            "--tls-required and --tls-client-auth-policy need --tls-cert and --tls-key"
        );
        self.validate_intervals()?;
        if self.access.auth_http_addresses.iter().any(AuthServer::is_empty) {
            warnings.push(
                "an empty --auth-http-address turns AUTH on and accepts no secret; omit the flag to turn AUTH off".to_owned(),
            );
        }

        if self.tls.tls_min_version < TlsVersion::Tls12 {
            warnings.push(
                "--tls-min-version is treated as tls1.2, the oldest supported version".to_owned(),
            );
        }
        Ok(())
    }

    /// As in Go nsqd, the interval of a feature that is off may be 0.
    fn validate_intervals(&self) -> anyhow::Result<()> {
        let stats = &self.stats;
        for (flag, interval, is_used) in [
            ("--statsd-interval", stats.statsd_interval, stats.statsd_address.is_some()),
            (
                "--e2e-processing-latency-window-time",
                stats.e2e_processing_latency_window_time,
                !stats.e2e_processing_latency_percentiles.is_empty(),
            ),
        ] {
            let is_valid = !is_used || interval >= Duration::from_millis(1);
            ensure!(is_valid, "{flag} is {interval:?}; it must be at least 1ms");
        }
        Ok(())
    }
}

/// Creates the flag parser.
pub(super) fn create_command() -> Command {
    nsq_flags::allow_boolean_values(Options::command()).no_binary_name(true)
}

/// Returns the value of `argument` if it has the form `--flag=value`.
fn get_flag_value<'a>(flag: &str, argument: &'a OsStr) -> Option<&'a OsStr> {
    let rest = argument.as_bytes().strip_prefix(b"--")?.strip_prefix(flag.as_bytes())?;
    rest.strip_prefix(b"=").map(OsStr::from_bytes)
}

/// Whether `argument` is an empty value of a flag in [`UNSET_IF_EMPTY`].
fn is_unset(argument: &OsStr) -> bool {
    UNSET_IF_EMPTY.iter().any(|flag| get_flag_value(flag, argument).is_some_and(OsStr::is_empty))
}

/// Whether `arguments` contain the flag `arg`.
fn is_given(arg: &Arg, arguments: &[OsString]) -> bool {
    let flag = arg.get_long().unwrap_or_default();
    arguments.iter().any(|argument| {
        get_flag_value(flag, argument).is_some() || *argument == *format!("--{flag}")
    })
}

/// Converts the config file to arguments, except for flags that `command_line` already sets.
fn read_config_file(
    path: &Path,
    command: &Command,
    command_line: &[OsString],
    warnings: &mut Vec<String>,
) -> anyhow::Result<Vec<OsString>> {
    let mut arguments = Vec::new();
    for (key, value) in parse_toml(&read_text(path)?)? {
        let Some(arg) = command.get_arguments().find(|arg| *arg.get_id() == key) else {
            // Ignoring a section would silently drop all of its keys, including access rules.
            ensure!(!value.is_table(), "there are no sections; remove the line [{key}]");
            warnings.push(format_unknown_key_warning(&key, command));
            continue;
        };
        if !is_given(arg, command_line) {
            arguments.extend(convert_to_arguments(arg, value).with_context(|| key)?);
        }
    }
    Ok(arguments)
}

/// Parses TOML. The parser's own error is not used, because it quotes the line, which may contain
/// an auth server's password.
fn parse_toml(text: &str) -> anyhow::Result<toml::Table> {
    text.parse().map_err(|error: toml::de::Error| {
        let preceding_text =
            error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        anyhow!("line {}: {}", preceding_text.split('\n').count(), error.message())
    })
}

/// Formats the warning for an unknown key. Go nsqd ignores those, so existing files contain them.
fn format_unknown_key_warning(key: &str, command: &Command) -> String {
    let flag = key.replace('_', "-");
    let intended_arg = command.get_arguments().find(|arg| arg.get_long() == Some(&flag));
    let hint = intended_arg.map(|arg| format!("; the key for --{flag} is {}", arg.get_id()));
    format!(
        "the config file's {key:?} is not a known key, and has no effect{}",
        hint.unwrap_or_default()
    )
}

/// Converts one config `value` to arguments for the flag `arg`.
fn convert_to_arguments(arg: &Arg, value: Value) -> anyhow::Result<Vec<OsString>> {
    let values = match (value, arg.get_action()) {
        (Value::Array(values), ArgAction::Append) => values,
        (Value::String(list), ArgAction::Append) => {
            list.split(',').map(str::trim).map(Value::from).collect()
        }
        (value, _) => vec![value],
    };
    let is_duration = arg.get_value_names().is_some_and(|names| names[0] == "TIME");
    let to_argument = |value| {
        let text = match value {
            Value::String(text) => text,
            Value::Integer(number) if is_duration => format!("{number}ms"),
            Value::Integer(number) => number.to_string(),
            Value::Float(number) => number.to_string(),
            Value::Boolean(value) => value.to_string(),
            other => bail!("a value of type {} is not supported", other.type_str()),
        };
        let argument = OsString::from(format!("--{}={text}", arg.get_long().unwrap_or_default()));
        // Parse the argument by itself, so that an error can name the file and the key.
        if let Err(error) = create_command().try_get_matches_from([&argument])
            && matches!(error.kind(), ErrorKind::ValueValidation | ErrorKind::InvalidValue)
            && !is_unset(&argument)
        {
            let message = nsq_flags::redact_error(error).to_string();
            let cause = message.trim_start_matches("error: ").split("\n\n").next();
            bail!("{}", cause.unwrap_or_default());
        }
        Ok(argument)
    };
    values.into_iter().map(to_argument).collect()
}
