//! The flags that control file names, compression and rotation.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{OsStringValueParser, TypedValueParser};

use crate::values;

/// The flags that control the output files.
#[derive(Clone, clap::Args)]
pub struct FileOptions {
    /// The directory for output files
    #[arg(long, value_name = "DIRECTORY", default_value = "/tmp")]
    #[arg(value_parser = OsStringValueParser::new().map(|path| PathBuf::from(if path.is_empty() { ".".into() } else { path })))]
    pub output_dir: PathBuf,
    /// The directory for files that are still being written [default: --output-dir]
    #[arg(long, value_name = "DIRECTORY")]
    work_dir: Option<std::ffi::OsString>,
    /// A file's name, with `<TOPIC>`, `<HOST>`, `<PID>`, `<DATETIME>` and `<REV>` filled in
    #[arg(long, value_name = "FORMAT", default_value = "<TOPIC>.<HOST><REV>.<DATETIME>.log")]
    pub filename_format: String,
    /// The strftime format of `<DATETIME>`; the file is rotated when its value changes
    #[arg(long, value_name = "FORMAT", default_value = "%Y-%m-%d_%H")]
    pub datetime_format: String,
    /// The value of `<HOST>`, with `<SHORT_HOST>` and `<HOSTNAME>` filled in
    #[arg(long, value_name = "FORMAT", default_value = "<SHORT_HOST>")]
    pub host_identifier: String,
    /// Compress the files
    #[arg(long)]
    pub gzip: bool,
    /// The compression level, from 1 (fastest) to 9 (smallest)
    #[arg(long, value_name = "LEVEL", default_value = "6")]
    #[arg(value_parser = values::parse_gzip_level)]
    pub gzip_level: u32,
    /// Create a file only when there is a message to write
    #[arg(long)]
    pub skip_empty_files: bool,
    /// Rotate a file once its uncompressed size exceeds this; 0 disables it
    #[arg(long, value_name = "BYTES", default_value = "0", value_parser = values::parse_count::<u64>)]
    pub rotate_size: u64,
    /// Rotate a file after this long; 0 disables it
    #[arg(long, value_name = "TIME", default_value = "0", value_parser = values::parse_duration_or_infinite)]
    pub rotate_interval: Duration,
}

impl FileOptions {
    /// Returns whether `--rotate-interval` is enabled.
    pub fn rotates_by_time(&self) -> bool {
        self.rotate_interval < Duration::MAX
    }

    /// Returns `--work-dir`, unless it is unset, empty or equal to `--output-dir`.
    pub fn work_dir(&self) -> Option<PathBuf> {
        let work_dir = self.work_dir.as_ref().filter(|directory| !directory.is_empty());
        work_dir.map(PathBuf::from).filter(|directory| *directory != self.output_dir)
    }
}
