use serde::{Deserialize, Serialize};

use crate::Finding;

/// Bounds the memory of a diagnosis, and the size of its response.
const MAX_FINDING_COUNT: usize = 1000;

/// The most severe findings, in the order of their severity and then of their addition.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Diagnosis {
    findings: Vec<Finding>,
    omitted_count: u64,
}

impl Diagnosis {
    /// The findings.
    pub fn findings(&self) -> &[Finding] {
        &self.findings
    }

    /// The number of further findings, none of which is more severe than the last one here.
    pub fn omitted_count(&self) -> u64 {
        self.omitted_count
    }

    /// Whether any finding is more than a note.
    pub fn has_problems(&self) -> bool {
        self.findings.iter().any(Finding::is_problem)
    }

    /// Adds `finding`, and omits the least severe one if there are too many.
    pub fn add(&mut self, finding: Finding) {
        let index = self.findings.partition_point(|other| other.severity <= finding.severity);
        self.findings.insert(index, finding);
        if self.findings.len() > MAX_FINDING_COUNT {
            self.findings.pop();
            self.omitted_count += 1;
        }
    }

    /// Adds the findings of `other`.
    pub fn merge(&mut self, other: Self) {
        self.omitted_count += other.omitted_count;
        other.findings.into_iter().for_each(|finding| self.add(finding));
    }

    /// See [`Finding::add_nsqctl_flags`].
    pub fn with_nsqctl_flags(mut self, flags: &[String]) -> Self {
        self.findings.iter_mut().for_each(|finding| finding.add_nsqctl_flags(flags));
        self
    }

    /// Records that the findings come from one of several independent brokers, at `address`.
    pub fn with_source(mut self, address: &str) -> Self {
        for finding in &mut self.findings {
            finding.problem = format!("at {address}, {}", finding.problem);
            finding.subject.broker = Some(address.to_owned());
        }
        self
    }

    /// Gives each finding without a start time the result of `find_time`.
    pub(crate) fn fill_start_times(&mut self, find_time: impl Fn(&Finding) -> Option<u64>) {
        for finding in self.findings.iter_mut().filter(|finding| finding.since.is_none()) {
            finding.since = find_time(finding);
        }
    }
}
