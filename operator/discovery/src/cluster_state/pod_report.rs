//! One report for all brokers of a pod.

use std::sync::Arc;

use nsq_catalog::DesiredState;
use nsq_peer::Report;

/// See [`super::LiveBroker::pod_report`]. A hub reports every second and may omit tens of thousands of
/// unused topics, so those are kept from one report to the next.
pub(super) struct PodReport {
    report: Arc<Report>,
    /// `None` unless the declared topics were added.
    completion: Option<Completion>,
}

/// What the added topics were derived from.
struct Completion {
    revision: u64,
    /// The sorted names of the topics that the hub did report.
    reported_names: Vec<String>,
}

impl PodReport {
    /// Wraps a `report` that lacks no topic.
    pub fn new(report: Arc<Report>) -> Self {
        Self { report, completion: None }
    }

    /// Adds the topics of `desired_state` to `report`, whose own are sorted by name.
    pub fn complete(
        mut report: Report,
        desired_state: &DesiredState,
        previous: Option<Self>,
    ) -> Self {
        let reported_names = Vec::from_iter(report.topics.iter().map(|topic| topic.name.clone()));
        let is_reusable = |previous: &Self| {
            previous.report.is_draining == report.is_draining
                && previous.completion.as_ref().is_some_and(|completion| {
                    let is_reported = |name| reported_names.binary_search(name).is_ok();
                    completion.revision == desired_state.revision
                        && completion.reported_names.iter().all(is_reported)
                })
        };
        let report = match previous.filter(is_reusable) {
            Some(Self { report: mut previous, .. }) => {
                Arc::make_mut(&mut previous).update_keeping_topics(report);
                previous
            }
            None => {
                report.add_declared_topics(desired_state);
                Arc::new(report)
            }
        };
        Self {
            report,
            completion: Some(Completion { revision: desired_state.revision, reported_names }),
        }
    }

    pub fn report(&self) -> &Arc<Report> {
        &self.report
    }
}

#[cfg(test)]
mod tests {
    use nsq_peer::TopicReport;
    use serde_json::json;

    use super::*;

    #[test]
    fn updated_report_equals_a_rebuilt_one() {
        let mut previous = None;
        for (unfinished, (revision, declared, reported, is_draining)) in (0..).zip([
            (1, "bd", "", false),
            (1, "bd", "b", false),
            (1, "bd", "abc", false),
            (1, "bd", "c", false),
            (2, "de", "c", false),
            (2, "de", "c", true),
        ]) {
            let topics = declared.chars().map(|name| (name.to_string(), json!({ "settings": {} })));
            let topics = serde_json::Map::from_iter(topics);
            let state = json!({ "revision": revision, "hubs": 1, "topics": topics });
            let state = serde_json::from_value(state).unwrap();
            let create_topic = |name: char| TopicReport {
                name: name.into(),
                depth: unfinished,
                ..Default::default()
            };
            let topics = reported.chars().map(create_topic).collect();
            let report = Report { topics, unfinished, is_draining, ..Report::default() };
            let updated = PodReport::complete(report.clone(), &state, previous);
            assert_eq!(updated.report(), PodReport::complete(report, &state, None).report());
            previous = Some(updated);
        }
    }
}
