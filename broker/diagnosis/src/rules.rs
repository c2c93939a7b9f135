//! The rules, with one module for each kind of subject.

mod brokers;
mod channels;
mod consumers;
mod disks;
mod labels;
mod objects;
mod shards;
mod topics;

use nsq_peer::Nanos;

use crate::summary::group_reports;
use crate::{ClusterState, Diagnosis, Finding, FindingCode, History, SECOND, Scope};
pub use objects::diagnose_objects;

/// A queue lags once a message has been due for longer than this.
const LAG_THRESHOLD: Nanos = 60 * SECOND;

/// The inputs of every rule.
#[derive(Clone, Copy)]
struct Context<'a> {
    state: &'a ClusterState<'a>,
    history: &'a History,
    scope: Scope<'a>,
}

/// Returns the findings on `state` within `scope`. Without `history` they lack rates and start times.
pub fn diagnose(state: &ClusterState, history: &History, scope: Scope) -> Diagnosis {
    let (context, mut diagnosis) = (Context { state, history, scope }, Diagnosis::default());
    let reports = group_reports(state, |topic| scope.includes_queue(topic, None));
    brokers::check_brokers(context, &mut diagnosis);
    disks::check_disks(context, &mut diagnosis);
    shards::check_shards(context, &mut diagnosis);
    topics::check_topics(context, &reports, &mut diagnosis);
    if let Some(topic) = scope.topic
        && !reports.contains_key(topic)
        && !state.desired_state.topics.contains_key(topic)
    {
        let fix = "Check the name. Publishing to a topic creates it, and so does a Topic.";
        let problem = format!("the topic {topic} does not exist");
        diagnosis.add(Finding::new(FindingCode::NoTopic, problem, fix));
    }
    diagnosis.fill_start_times(|finding| history.find_start_time(finding.code, &finding.subject));
    diagnosis
}
