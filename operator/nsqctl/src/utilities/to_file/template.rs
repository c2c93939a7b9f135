//! Expands `--filename-format`.

use std::path::Path;

use jiff::fmt::strtime;
use jiff::tz::TimeZone;
use jiff::{Timestamp, ZonedDateTime};

use super::options::FileOptions;

/// The placeholder for the number that distinguishes files with otherwise equal names.
pub const REVISION: &str = "<REV>";

/// Produces relative file names in which every placeholder but [`REVISION`] is expanded.
pub struct FileNameTemplate {
    format: String,
    datetime_format: String,
    zone: TimeZone,
}

impl FileNameTemplate {
    /// Validates the format flags, and expands the placeholders that never change.
    pub fn new(file_options: &FileOptions) -> Result<Self, String> {
        let system = rustix::system::uname();
        let hostname = system.nodename().to_string_lossy();
        let host =
            Some(file_options.host_identifier.as_str()).filter(|identifier| !identifier.is_empty());
        let host = host
            .unwrap_or("<SHORT_HOST>")
            .replace("<SHORT_HOST>", hostname.split('.').next().unwrap_or_default())
            .replace("<HOSTNAME>", &hostname);
        let mut format = file_options.filename_format.trim_start_matches('/').to_owned();

        let rotates = file_options.rotate_size > 0 || file_options.rotates_by_time();
        if !(file_options.gzip || rotates || file_options.work_dir().is_some()) {
            format = format.replace(REVISION, "");
        } else if !format.contains(REVISION) {
            return Err("with gzip, rotation or --work-dir, --filename-format needs <REV>".into());
        }
        if file_options.gzip && !format.ends_with(".gz") {
            format += ".gz";
        }
        let format =
            format.replace("<HOST>", &host).replace("<PID>", &std::process::id().to_string());
        let datetime_format = file_options.datetime_format.clone();
        let template = Self { format, datetime_format, zone: load_local_time_zone() };
        template.expand("").map_err(|error| format!("--datetime-format: {error}"))?;
        Ok(template)
    }

    /// Returns the file name for `topic` at the current time.
    pub fn expand(&self, topic: &str) -> Result<String, jiff::Error> {
        let now = ZonedDateTime::new(Timestamp::now(), self.zone.clone());
        // As in Go's utility, an unknown specifier is copied to the name.
        let config = strtime::Config::new().lenient(true);
        let time = strtime::BrokenDownTime::from(&now)
            .to_string_with_config(&config, &self.datetime_format)?;
        // These are valid topic names, but as path components they would escape the directory.
        let topic = if matches!(topic, "." | "..") { &topic.replace('.', "%2E") } else { topic };
        Ok(self.format.replace("<DATETIME>", &time).replace("<TOPIC>", topic))
    }
}

fn load_local_time_zone() -> TimeZone {
    let name = std::env::var("TZ").unwrap_or_else(|_| "/etc/localtime".to_owned());
    let rules = std::fs::read(Path::new("/usr/share/zoneinfo").join(name.trim_start_matches(':')));
    let zone = rules.ok().and_then(|rules| TimeZone::tzif(&name, &rules).ok());
    zone.or_else(|| TimeZone::posix(&name).ok()).unwrap_or(TimeZone::UTC)
}
