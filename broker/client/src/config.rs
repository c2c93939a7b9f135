//! Client options, as set by `--consumer-opt` and `--producer-opt`.

use std::fmt::Debug;
use std::num::{NonZeroU16, NonZeroUsize};
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use nsq_flags::parse_boolean;

use crate::tls::TlsSettings;

const SECOND: Duration = Duration::from_secs(1);
const DEFAULT_HEARTBEAT_INTERVAL: Duration = Duration::from_secs(30);

/// A client's options, named as in go-nsq.
#[derive(Clone)]
pub struct Config {
    pub user_agent: String,
    pub max_in_flight: u32,
    pub auth_secret: Option<String>,
    pub lookupd_authorization: bool,
    pub lookupd_poll_timeout: Duration,
    pub(crate) lookupd_poll_interval: Duration,
    pub(crate) lookupd_poll_jitter: f64,
    pub(crate) client_id: String,
    pub(crate) hostname: String,
    pub(crate) topology_region: Option<String>,
    pub(crate) topology_zone: Option<String>,
    pub(crate) dial_timeout: Duration,
    pub(crate) read_timeout: Duration,
    /// `None` disables heartbeats, which brokers allow only for producers.
    pub(crate) heartbeat_interval: Option<Duration>,
    pub(crate) local_addr: Option<String>,
    pub(crate) msg_timeout: Option<Duration>,
    pub(crate) max_msg_size: Option<NonZeroUsize>,
    pub(crate) output_buffer_size: Option<i64>,
    pub(crate) output_buffer_timeout: Option<Duration>,
    pub(crate) sample_rate: i64,
    pub(crate) rdy_redistribute_interval: Duration,
    /// Messages with more attempts are finished unprocessed. `None` is unlimited.
    pub(crate) max_attempts: Option<NonZeroU16>,
    pub(crate) default_requeue_delay: Duration,
    pub(crate) max_requeue_delay: Duration,
    pub(crate) backoff_multiplier: Duration,
    pub(crate) max_backoff_duration: Duration,
    pub(crate) backoff_jitter: bool,
    pub(crate) snappy: bool,
    pub(crate) deflate: bool,
    pub(crate) deflate_level: i64,
    pub(crate) tls_v1: bool,
    pub(crate) tls: TlsSettings,
}

impl Default for Config {
    fn default() -> Self {
        let hostname = rustix::system::uname().nodename().to_string_lossy().into_owned();
        Self {
            user_agent: concat!("nsq-client/", env!("CARGO_PKG_VERSION")).to_owned(),
            max_in_flight: 200,
            auth_secret: None,
            lookupd_authorization: true,
            lookupd_poll_timeout: 5 * SECOND,
            lookupd_poll_interval: 5 * SECOND,
            lookupd_poll_jitter: 0.3,
            client_id: hostname.split('.').next().unwrap_or_default().to_owned(),
            hostname,
            topology_region: None,
            topology_zone: None,
            dial_timeout: 10 * SECOND,
            read_timeout: 60 * SECOND,
            heartbeat_interval: Some(DEFAULT_HEARTBEAT_INTERVAL),
            local_addr: None,
            msg_timeout: None,
            max_msg_size: None,
            output_buffer_size: None,
            output_buffer_timeout: None,
            sample_rate: 0,
            rdy_redistribute_interval: SECOND,
            max_attempts: None,
            default_requeue_delay: 90 * SECOND,
            max_requeue_delay: 900 * SECOND,
            backoff_multiplier: SECOND,
            max_backoff_duration: 120 * SECOND,
            backoff_jitter: false,
            snappy: false,
            deflate: false,
            deflate_level: 6,
            tls_v1: false,
            tls: TlsSettings::default(),
        }
    }
}

impl Config {
    /// Applies an option written as `name,value`, or as `name` alone for `true`. Errors never
    /// include the value, which may be a secret.
    pub fn set(&mut self, option: &str) -> Result<(), String> {
        let (name, value) = option.split_once(',').unwrap_or((option, "true"));
        let is_separator =
            |character: char| !character.is_ascii_alphanumeric() && !matches!(character, '_' | '-');
        if let Some((name, _)) = name.split_once(is_separator) {
            return Err(format!("expected a comma after the option's name, as in {name},VALUE"));
        }
        self.set_value(&name.replace('-', "_"), value).map_err(|cause| format!("{name}: {cause}"))
    }

    fn set_value(&mut self, name: &str, value: &str) -> Result<(), String> {
        let is_disabled = matches!(value, "-1" | "-1ms");
        match name {
            "auth_secret" => self.auth_secret = Some(value.to_owned()),
            "backoff_multiplier" => self.backoff_multiplier = parse_duration(value)?,
            "backoff_strategy" => {
                self.backoff_jitter = match value {
                    "" | "exponential" => false,
                    "full_jitter" => true,
                    _ => return Err("expected exponential or full_jitter".to_owned()),
                }
            }
            "client_id" => self.client_id = value.to_owned(),
            "default_requeue_delay" => self.default_requeue_delay = parse_duration(value)?,
            "deflate" => self.deflate = parse_boolean(value)?,
            "deflate_level" => self.deflate_level = parse_number(value, 1..=9)?,
            "dial_timeout" => self.dial_timeout = parse_positive_duration(value)?,
            "heartbeat_interval" if is_disabled => self.heartbeat_interval = None,
            "heartbeat_interval" => {
                self.heartbeat_interval =
                    Some(parse_duration_or(value, DEFAULT_HEARTBEAT_INTERVAL)?)
            }
            "hostname" => self.hostname = value.to_owned(),
            "local_addr" => self.local_addr = (!value.is_empty()).then(|| value.to_owned()),
            "lookupd_poll_interval" => self.lookupd_poll_interval = parse_positive_duration(value)?,
            "lookupd_poll_jitter" => self.lookupd_poll_jitter = parse_number(value, 0.0..=1.0)?,
            "lookupd_poll_timeout" => {
                self.lookupd_poll_timeout = parse_duration_or(value, Duration::MAX)?
            }
            "max_attempts" => {
                self.max_attempts = NonZeroU16::new(parse_number(value, 0..=u16::MAX)?)
            }
            "max_backoff_duration" => self.max_backoff_duration = parse_duration(value)?,
            "max_in_flight" => self.max_in_flight = parse_number(value, 0..=u32::MAX)?,
            "max_msg_size" => {
                self.max_msg_size = NonZeroUsize::new(parse_number(value, 0..=i32::MAX as usize)?)
            }
            "max_requeue_delay" => self.max_requeue_delay = parse_duration(value)?,
            "msg_timeout" => self.msg_timeout = Some(parse_duration(value)?),
            "output_buffer_size" => {
                self.output_buffer_size = Some(parse_number(value, -1..=1 << 30)?)
            }
            "output_buffer_timeout" if is_disabled => self.output_buffer_size = Some(-1),
            "output_buffer_timeout" => self.output_buffer_timeout = Some(parse_duration(value)?),
            "rdy_redistribute_interval" => {
                self.rdy_redistribute_interval = parse_positive_duration(value)?
            }
            "read_timeout" => self.read_timeout = parse_positive_duration(value)?,
            "sample_rate" => self.sample_rate = parse_number(value, 0..=99)?,
            // Despite its name, go-nsq sends the secret while this is true.
            "skip_lookupd_authorization" => self.lookupd_authorization = parse_boolean(value)?,
            "snappy" => self.snappy = parse_boolean(value)?,
            "tls_cert" => self.tls.certificate = Some(value.into()),
            "tls_insecure_skip_verify" => self.tls.skip_verify = parse_boolean(value)?,
            "tls_key" => self.tls.key = Some(value.into()),
            "tls_min_version" => {
                self.tls.requires_tls13 = match value {
                    "ssl3.0" | "tls1.0" | "tls1.1" | "tls1.2" => false,
                    "tls1.3" => true,
                    _ => return Err("expected tls1.2 or tls1.3".to_owned()),
                }
            }
            "tls_root_ca_file" => self.tls.roots = Some(value.into()),
            "tls_v1" => self.tls_v1 = parse_boolean(value)?,
            "topology_region" => self.topology_region = Some(value.to_owned()),
            "topology_zone" => self.topology_zone = Some(value.to_owned()),
            "user_agent" => self.user_agent = value.to_owned(),
            // Ignored: RDY is redistributed at a fixed interval, and the read timeout also ends a
            // blocked write.
            "low_rdy_idle_timeout" | "low_rdy_timeout" | "write_timeout" => {
                _ = parse_duration(value)?
            }
            _ => return Err("there is no such option".to_owned()),
        }
        Ok(())
    }
}

/// Parses a Go duration, or an integer number of milliseconds.
fn parse_duration(text: &str) -> Result<Duration, String> {
    let millis = text.parse::<u32>().map(|millis| Duration::from_millis(millis.into()));
    millis.or_else(|_| nsq_flags::parse_duration(text))
}

/// Parses a duration, and replaces zero with `fallback`.
fn parse_duration_or(text: &str, fallback: Duration) -> Result<Duration, String> {
    parse_duration(text).map(|duration| if duration.is_zero() { fallback } else { duration })
}

fn parse_positive_duration(text: &str) -> Result<Duration, String> {
    Some(parse_duration(text)?)
        .filter(|duration| !duration.is_zero())
        .ok_or("expected a duration above 0".to_owned())
}

fn parse_number<T: FromStr + PartialOrd + Debug>(
    text: &str,
    range: RangeInclusive<T>,
) -> Result<T, String> {
    let number = text.parse().ok().filter(|number| range.contains(number));
    number.ok_or_else(|| format!("expected a number from {:?} to {:?}", range.start(), range.end()))
}
