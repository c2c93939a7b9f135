//! Parses the command line under each of the program's names, and dispatches to a command.

use std::ffi::OsString;
use std::path::Path;
use std::sync::LazyLock;

use clap::{Arg, CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::commands::admin::Action;
use crate::commands::{
    admin, bench, can_i, doctor, drain, message, peek, promote, replay, status, top,
};
use crate::context::{Context, Globals, NSQCTL};
use crate::error;
use crate::output;
use crate::utilities::{publish, relay, stat, tail, to_file, to_http};

/// The names of NSQ's Go utilities. Each is an alias of a subcommand.
const UTILITIES: [&str; 6] =
    ["nsq_tail", "to_nsq", "nsq_to_file", "nsq_to_http", "nsq_to_nsq", "nsq_stat"];

/// What a utility's `--version` prints after its name: the NSQ release that it is compatible with.
static UTILITY_VERSION: LazyLock<String> =
    LazyLock::new(|| format!("v{}", nsq_protocol::NSQ_VERSION));

const EXAMPLES: &str = "\
Examples:
  nsqctl status                            the only NsqCluster in the current namespace
  nsqctl -n shop --cluster main doctor
  echo hello | nsqctl publish --topic orders
  nsqctl tail --topic orders --nsqd-tcp-address 127.0.0.1:4150";

/// Inspect, administer and use kube-nsq, or any other NSQ.
///
/// Commands take the addresses of brokers or of lookup servers. Without addresses, they find an
/// NsqCluster through the kubeconfig, from its own namespace or from a member namespace.
#[derive(Parser)]
#[command(name = NSQCTL, version, after_help = format!("{EXAMPLES}\n\n{}", error::EXIT_CODES_HELP))]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub globals: Globals,
}

/// A subcommand with its arguments.
#[derive(Subcommand)]
pub enum Command {
    Status(status::Args),
    Top(top::Args),
    Doctor(doctor::Args),
    CanI(can_i::Args),
    Peek(peek::Args),
    Message(message::Args),
    Rewind(replay::Rewind),
    Redrive(replay::Redrive),
    /// Stop delivering a topic's or a channel's messages
    #[command(after_help = "Example:\n  nsqctl pause orders billing")]
    Pause(admin::Args),
    /// Resume delivery of a topic's or a channel's messages
    #[command(after_help = "Example:\n  nsqctl unpause orders billing")]
    Unpause(admin::Args),
    /// Discard a channel's messages, or a topic's messages that have not reached a channel
    #[command(after_help = "Example:\n  nsqctl empty orders billing --yes")]
    Empty(admin::DestructiveArgs),
    /// Delete a topic or a channel, with its messages
    #[command(after_help = "Example:\n  nsqctl delete orders billing")]
    Delete(admin::DestructiveArgs),
    Drain(drain::Args),
    Promote(promote::Args),
    Bench(bench::Args),
    #[command(visible_alias = "nsq_tail")]
    Tail(tail::Args),
    #[command(visible_alias = "to_nsq")]
    Publish(publish::Args),
    #[command(visible_alias = "nsq_to_file")]
    ToFile(to_file::Args),
    #[command(visible_alias = "nsq_to_http")]
    ToHttp(to_http::Args),
    #[command(visible_alias = "nsq_to_nsq")]
    Relay(relay::Args),
    #[command(visible_alias = "nsq_stat")]
    Stat(stat::Args),
    /// Print the completions for a shell
    #[command(after_help = "Example:\n  source <(nsqctl completions bash)")]
    Completions {
        shell: clap_complete::Shell,
    },
}

impl Command {
    /// Runs the command until it completes or handles a signal.
    pub async fn run(self, context: &Context) -> anyhow::Result<()> {
        match self {
            Self::Status(args) => context.run_interruptible(args.run(context)).await,
            Self::Top(args) => args.run(context).await,
            Self::Doctor(args) => context.run_interruptible(args.run(context)).await,
            Self::CanI(args) => context.run_interruptible(args.run(context)).await,
            Self::Peek(args) => context.run_interruptible(args.run(context)).await,
            Self::Message(args) => context.run_interruptible(args.run(context)).await,
            Self::Rewind(args) => context.run_interruptible(args.run(context)).await,
            Self::Redrive(args) => context.run_interruptible(args.run(context)).await,
            Self::Pause(args) => context.run_interruptible(args.run(Action::Pause, context)).await,
            Self::Unpause(args) => {
                context.run_interruptible(args.run(Action::Unpause, context)).await
            }
            Self::Empty(args) => context.run_interruptible(args.run(Action::Empty, context)).await,
            Self::Delete(args) => {
                context.run_interruptible(args.run(Action::Delete, context)).await
            }
            Self::Promote(args) => context.run_interruptible(args.run(context)).await,
            Self::Drain(args) => args.run(context).await,
            Self::Bench(args) => args.run(context).await,
            Self::Tail(args) => args.run(context).await,
            Self::Publish(args) => args.run(context).await,
            Self::ToFile(args) => args.run(context).await,
            Self::ToHttp(args) => args.run(context).await,
            Self::Relay(args) => args.run(context).await,
            Self::Stat(args) => args.run(context).await,
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut build_command(), NSQCTL, &mut script);
                output::print(script).await
            }
        }
    }
}

impl Cli {
    /// Parses `args`, and returns the result with the program's name. Exits on a usage error, and
    /// after printing help.
    pub fn load(mut args: impl Iterator<Item = OsString>) -> (Self, &'static str) {
        let path = args.next().unwrap_or_default();
        let name = Path::new(&path).file_name().unwrap_or_default();
        let utility = UTILITIES.into_iter().find(|utility| name == *utility);
        let mut words: Vec<_> = utility.map(OsString::from).into_iter().chain(args).collect();

        let index = find_subcommand_index(&words);
        let mut command =
            build_command().bin_name(if name == "kubectl-nsq" { "kubectl nsq" } else { NSQCTL });
        if words.get(index).is_some_and(|word| UTILITIES.iter().any(|name| word == name)) {
            command = command.mut_subcommands(restore_go_n_flag);
        }
        let is_to_nsq = words.get(index).is_some_and(|word| word == "to_nsq");
        let subcommand = words.get(index).and_then(|word| command.find_subcommand(word));
        if let Some(subcommand) =
            subcommand.filter(|candidate| find_utility_name(candidate).is_some())
        {
            let flags = words.split_off(index + 1);
            words.extend(nsq_flags::normalize_args(subcommand, flags));
        }
        let matches = command.try_get_matches_from([path].into_iter().chain(words));
        let matches = matches.unwrap_or_else(|error| nsq_flags::redact_error(error).exit());
        let mut cli = Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
        if is_to_nsq && let Command::Publish(args) = &mut cli.command {
            args.disable_text_mode();
        }
        (cli, utility.unwrap_or(NSQCTL))
    }
}

fn build_command() -> clap::Command {
    Cli::command().mut_subcommands(|subcommand| {
        let Some(name) = find_utility_name(&subcommand) else { return subcommand };
        nsq_flags::allow_boolean_values(subcommand)
            .args_override_self(true)
            .display_name(name)
            .version(UTILITY_VERSION.as_str())
    })
}

/// Gives `-n` the meaning that it has in the Go utility, if that has such a flag. The flag is the
/// one with the alias `--n`.
fn restore_go_n_flag(subcommand: clap::Command) -> clap::Command {
    let is_go_flag = |arg: &&Arg| arg.get_all_aliases().is_some_and(|names| names.contains(&"n"));
    let Some(id) = subcommand.get_arguments().find(is_go_flag).map(|arg| arg.get_id().clone())
    else {
        return subcommand;
    };
    let help = "The namespace; -n means this only before the command";
    subcommand
        .mut_arg(id, |arg| arg.short('n').long("n").alias(None))
        .arg(Arg::new("namespace").long("namespace").help(help))
}

fn find_utility_name(subcommand: &clap::Command) -> Option<&'static str> {
    UTILITIES.into_iter().find(|name| subcommand.get_all_aliases().any(|alias| alias == *name))
}

/// Returns the index of the subcommand in `words`. Every flag that may precede it takes a value, in
/// the same argument or the next.
fn find_subcommand_index(words: &[OsString]) -> usize {
    let mut index = 0;
    while let Some([b'-', flag @ ..]) = words.get(index).map(|word| word.as_encoded_bytes()) {
        let has_value = flag.contains(&b'=') || (flag.len() > 1 && flag[0] != b'-');
        index += if has_value { 1 } else { 2 };
    }
    index
}
