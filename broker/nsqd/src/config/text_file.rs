//! Reads the files that users write: the config file and manifests.

use std::path::Path;

/// Reads a file as UTF-8, or as UTF-16 if it starts with that byte order mark, as PowerShell's
/// files do.
pub fn read_text(path: &Path) -> anyhow::Result<String> {
    let bytes = std::fs::read(path)?;
    let (text, _, has_errors) = encoding_rs::UTF_8.decode(&bytes);
    anyhow::ensure!(!has_errors, "it is not valid UTF-8; save the file as UTF-8");
    Ok(text.into_owned())
}
