//! Measurements, and their comparison with a load's targets.

use std::collections::BTreeMap;

use nsq_load::compute_percentile;
use serde::{Deserialize, Serialize};

use crate::load::Load;
use crate::server::Server;

/// If the machine's limit is below a target, this fraction of the limit meets the target.
const MIN_LIMIT_FRACTION: f64 = 0.85;

/// A measured quantity.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub enum Metric {
    Rate,
    Cpu,
    ServerCpuPercent,
    ClientCpuPercent,
    Millicores,
    HubMillicores,
    P50,
    P99,
    MaxLateness,
    FirstOk,
    AfterKill,
    AfterTerm,
    ResponseTime,
    Private,
    Resident,
    Peak,
}

impl Metric {
    /// Returns the metric's display name and unit.
    pub fn label(self) -> (&'static str, &'static str) {
        match self {
            Self::Rate => ("rate", "/s"),
            Self::Cpu => ("CPU each", " µs"),
            Self::ServerCpuPercent => ("server CPU", "%"),
            Self::ClientCpuPercent => ("client CPU", "%"),
            Self::Millicores => ("CPU", " millicores"),
            Self::HubMillicores => ("all hubs' CPU", " millicores"),
            Self::P50 => ("p50", " µs"),
            Self::P99 => ("p99", " µs"),
            Self::MaxLateness => ("latest delivery", " ms"),
            Self::FirstOk => ("first OK", " ms"),
            Self::AfterKill => ("after SIGKILL", " ms"),
            Self::AfterTerm => ("after SIGTERM", " ms"),
            Self::ResponseTime => ("time", " ms"),
            Self::Private => ("private", " MiB"),
            Self::Resident => ("resident", " MiB"),
            Self::Peak => ("peak", " MiB"),
        }
    }

    /// Formats `value` with the metric's unit.
    pub fn format_value(self, value: f64) -> String {
        format!("{}{}", format_number(value), self.label().1)
    }
}

/// Formats `value` with three significant digits and thousands separators.
pub fn format_number(value: f64) -> String {
    let magnitude = if value.is_normal() { value.log10().floor() as i32 } else { 2 };
    let step = 10f64.powi(magnitude - 2);
    let mut text = format!("{:.*}", (2 - magnitude).max(0) as usize, (value / step).round() * step);
    let digits = text.find('.').unwrap_or(text.len());
    (3..digits).step_by(3).for_each(|from_end| text.insert(digits - from_end, ','));
    text
}

/// The value of each metric in one run.
pub type Measurements = BTreeMap<Metric, f64>;

/// Returns the median of each metric over `runs`, which must not be empty.
pub fn compute_medians(runs: &[Measurements]) -> Measurements {
    let median =
        |metric| compute_percentile(&mut Vec::from_iter(runs.iter().map(|run| run[metric])), 50);
    runs[0].keys().map(|metric| (*metric, median(metric))).collect()
}

/// A performance goal of a load.
#[derive(Clone, Copy)]
pub enum Target {
    /// Be this many times better than the given server.
    Gain(Server, Metric, f64),
    /// Stay below this value.
    Under(Metric, f64),
}

/// A target's description, and whether it was met.
pub struct TargetResult {
    pub target: String,
    pub is_met: bool,
}

/// A load's median measurements on each server that ran it. Our nsqd is first.
pub struct LoadResult {
    pub group: &'static str,
    pub load: &'static Load,
    pub servers: Vec<(Server, Measurements)>,
}

impl LoadResult {
    /// Returns the value of `metric` on the given server, if it was measured.
    pub fn get_value(&self, measured_server: Server, metric: Metric) -> Option<f64> {
        self.servers.iter().find(|(server, _)| *server == measured_server)?.1.get(&metric).copied()
    }

    /// Returns how many times better our nsqd is than `other` on `metric`.
    pub fn compute_gain(&self, other: Server, metric: Metric) -> Option<f64> {
        let ratio = self.get_value(Server::Ours, metric)? / self.get_value(other, metric)?;
        Some(if metric == Metric::Rate { ratio } else { ratio.recip() })
    }

    /// Checks each target, except those relative to a server that did not run.
    pub fn check_targets(&self) -> Vec<TargetResult> {
        let metric = self.load.primary_metric();
        let min_gain = self.load.min_gain.map(|gain| Target::Gain(Server::Go, metric, gain));
        let targets = self.load.targets.iter().copied().chain(min_gain);
        targets.filter_map(|target| self.check_target(target)).collect()
    }

    fn check_target(&self, target: Target) -> Option<TargetResult> {
        let (peer, metric, factor) = match target {
            Target::Gain(peer, metric, factor) => (peer, metric, factor),
            Target::Under(metric, limit) => {
                let target = format!("{} under {}", metric.label().0, metric.format_value(limit));
                let is_met = self.get_value(Server::Ours, metric)? < limit;
                return Some(TargetResult { target, is_met });
            }
        };
        let gain = self.compute_gain(peer, metric)?;
        let target = format!("{} {factor}× {peer} (at {}×)", metric.label().0, format_number(gain));
        Some(match self.compute_limit_fraction().filter(|_| metric == Metric::Rate) {
            Some(fraction) if gain.max(gain / fraction) < factor => TargetResult {
                target: format!(
                    "{target}, or 85% of the machine's limit (at {:.0}%)",
                    fraction * 100.0
                ),
                is_met: fraction >= MIN_LIMIT_FRACTION,
            },
            _ => TargetResult { target, is_met: gain >= factor },
        })
    }

    /// Returns our rate as a fraction of the machine's limit, which is the slower stub's rate. A stub
    /// that we clearly outrun shows no limit.
    fn compute_limit_fraction(&self) -> Option<f64> {
        let stubs = [Server::Floor, Server::Null].into_iter();
        let fractions = stubs.filter_map(|stub| self.compute_gain(stub, Metric::Rate));
        fractions.filter(|fraction| fraction * MIN_LIMIT_FRACTION <= 1.0).reduce(f64::max)
    }
}
