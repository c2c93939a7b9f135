//! Builds the shell commands that findings suggest. Every word is quoted as the shell requires.

use crate::Finding;

/// Ends the flags, before a name that starts with a hyphen.
const END_OF_FLAGS: &str = "--";

/// Builds an `nsqctl` command from `words`, which are a subcommand and its flags, and from `names`.
pub fn build_nsqctl_command(words: &[&str], names: &[&str]) -> Option<String> {
    if names.iter().any(|name| name.starts_with('-')) {
        return join_words(&[&["nsqctl"], words, &[END_OF_FLAGS], names].concat());
    }
    let flag_index = words.iter().position(|word| word.starts_with('-')).unwrap_or(words.len());
    let (subcommand, flags) = words.split_at(flag_index);
    join_words(&[&["nsqctl"], subcommand, names, flags].concat())
}

/// Builds a `kubectl` command in `namespace`.
pub fn build_kubectl_command(namespace: &str, words: &[&str]) -> Option<String> {
    join_words(&[&["kubectl", "-n", namespace], words].concat())
}

/// Returns `None` if a word has a control character, which an interactive shell acts on even in quotes.
fn join_words(words: &[&str]) -> Option<String> {
    let is_printable = !words.iter().any(|word| word.contains(char::is_control));
    shlex::try_join(words.iter().copied()).ok().filter(|_| is_printable)
}

impl Finding {
    /// Adds `flags`, which select the brokers, to the command if it runs `nsqctl`.
    pub fn add_nsqctl_flags(&mut self, flags: &[String]) {
        let words = self.command.as_deref().and_then(shlex::split).unwrap_or_default();
        if words.first().is_some_and(|program| program == "nsqctl") {
            let index = words.iter().position(|word| word == END_OF_FLAGS).unwrap_or(words.len());
            let words = words[..index].iter().chain(flags).chain(&words[index..]);
            self.command = join_words(&Vec::from_iter(words.map(String::as_str)));
        }
    }
}
