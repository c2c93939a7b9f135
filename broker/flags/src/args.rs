use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use clap::{Arg, ArgAction, Command};

/// Lets every `bool` flag take a value, as in `--snappy=false`.
pub fn allow_boolean_values(command: Command) -> Command {
    command.mut_args(|arg| {
        if !matches!(arg.get_action(), ArgAction::SetTrue) {
            return arg;
        }
        let is_enabled_by_default = !arg.get_default_values().is_empty();
        arg.action(ArgAction::Set)
            .value_name("BOOL")
            .value_parser(crate::parse_boolean)
            .num_args(0..=1)
            .require_equals(true)
            .default_missing_value("true")
            .default_value(if is_enabled_by_default { "true" } else { "false" })
            .hide_default_value(!is_enabled_by_default)
    })
}

/// Rewrites `args`, which exclude the program name, so that each long flag is one argument:
/// `--flag` or `--flag=value`. The integer value of a flag whose value name is `N`, `SIZE` or
/// `PORT` is converted to decimal.
pub fn normalize_args(
    command: &Command,
    args: impl IntoIterator<Item = OsString>,
) -> Vec<OsString> {
    let mut args = args.into_iter();
    let mut normalized_args = Vec::new();
    while let Some(arg) = args.next() {
        if arg == "--" {
            normalized_args.extend([arg].into_iter().chain(args));
            break;
        }
        let bytes = arg.as_bytes();
        let Some(flag) = bytes.strip_prefix(b"--").or(bytes.strip_prefix(b"-")) else {
            normalized_args.push(arg);
            continue;
        };
        let name = flag.split(|byte| *byte == b'=').next().unwrap_or_default();
        let definition = command
            .get_arguments()
            .find(|definition| definition.get_long().map(str::as_bytes) == Some(name));
        if definition.is_none() && name.len() <= 1 {
            normalized_args.push(arg);
            continue;
        }
        let mut long_flag = OsString::from("--");
        long_flag.push(OsStr::from_bytes(flag));
        // As in Go, the next argument is the value even if it starts with a dash.
        if name == flag
            && definition.is_some_and(needs_value)
            && let Some(value) = args.next()
        {
            long_flag.push("=");
            long_flag.push(value);
        }
        let is_integer = definition
            .and_then(Arg::get_value_names)
            .is_some_and(|names| ["N", "SIZE", "PORT"].contains(&names[0].as_str()));
        normalized_args.push(
            is_integer.then(|| convert_to_decimal(&long_flag)).flatten().unwrap_or(long_flag),
        );
    }
    normalized_args
}

/// Rewrites `--flag=0x10` as `--flag=16`. Returns `None` if the value is not an integer.
fn convert_to_decimal(long_flag: &OsStr) -> Option<OsString> {
    let (flag, literal) = long_flag.to_str()?.split_once('=')?;
    Some(format!("{flag}={}", crate::parse_integer(literal).ok()?).into())
}

fn needs_value(arg: &Arg) -> bool {
    arg.get_action().takes_values() && !arg.is_require_equals_set()
}

#[cfg(test)]
mod tests {
    use clap::{CommandFactory, FromArgMatches, Parser};

    use super::*;

    #[derive(Debug, PartialEq, Parser)]
    struct Flags {
        #[arg(long)]
        quiet: bool,
        #[arg(long, default_value = "true")]
        snappy: bool,
        #[arg(long, default_value = "")]
        prefix: String,
        #[arg(short, default_value = "0")]
        n: u8,
    }

    fn parse_line(line: &str) -> Result<(bool, bool, String, u8), clap::Error> {
        let command = allow_boolean_values(Flags::command()).no_binary_name(true);
        let normalized_args = normalize_args(&command, line.split_whitespace().map(OsString::from));
        let flags = Flags::from_arg_matches(&command.try_get_matches_from(normalized_args)?)?;
        Ok((flags.quiet, flags.snappy, flags.prefix, flags.n))
    }

    #[test]
    fn go_and_gnu_syntax_are_equivalent() {
        assert_eq!(parse_line("").unwrap(), (false, true, String::new(), 0));
        for line in [
            "--quiet --snappy=false --prefix=-quiet -n 3",
            "-quiet -snappy=0 -prefix -quiet -n=3",
            "-n 3 --prefix -quiet -quiet=T -snappy=False",
        ] {
            assert_eq!(parse_line(line).unwrap(), (true, false, "-quiet".to_owned(), 3), "{line}");
        }
    }

    #[test]
    fn invalid_arguments_are_rejected() {
        for line in ["-quite", "-quiet false", "-quiet=no", "-prefix", "---quiet", "-- -quiet"] {
            assert!(parse_line(line).is_err(), "{line}");
        }
    }
}
