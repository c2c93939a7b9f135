use clap::error::{ContextKind, ContextValue};

/// Returns `address` without the credentials and the query string that a URL may contain.
pub fn redact_address(address: &str) -> String {
    let (scheme, rest) = address.split_at(address.find("://").map_or(0, |start| start + 3));
    // A malformed URL may have `@` or `?` anywhere, so remove all that could be a secret.
    let start = rest.rfind('@').map_or(0, |index| index + 1);
    let end = rest.find('?').unwrap_or(rest.len());
    format!("{scheme}{}", rest.get(start..end).unwrap_or("…"))
}

/// Redacts the rejected argument that clap quotes in `error`. In a container, standard error goes
/// to a log.
pub fn redact_error(mut error: clap::Error) -> clap::Error {
    for kind in [ContextKind::InvalidValue, ContextKind::InvalidArg, ContextKind::InvalidSubcommand]
    {
        if let Some(ContextValue::String(argument)) = error.get(kind) {
            error.insert(kind, ContextValue::String(redact_address(argument)));
        }
    }
    error
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_and_query_are_removed() {
        for (address, expected) in [
            ("host:4151", "host:4151"),
            ("user:secret@host:4151", "host:4151"),
            ("https://user:se/cr@et@host/path?token=secret", "https://host/path"),
            ("http://user:sec?ret@host", "http://…"),
            ("http://host?token=sec@ret", "http://…"),
        ] {
            assert_eq!(redact_address(address), expected);
        }
    }
}
