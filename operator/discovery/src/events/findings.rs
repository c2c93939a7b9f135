//! Creates a Warning Event for each problem that a diagnosis finds, on the resource that has it.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, UNIX_EPOCH};

use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::api::events::v1::Event;
use kube::{Api, Client};
use nsq_api::names::ClusterId;
use nsq_diagnosis::{Finding, Scope, format_time};
use nsq_lookup::diagnose_brokers;
use tokio::time::sleep;

use super::create_event;
use super::event::{MAX_NOTE_BYTES, build_base_event};
use super::resource_index::{ResourceIndex, Target};
use crate::registry::BrokerRegistry;

/// A problem gets an Event once two consecutive passes have found it.
const PASS_INTERVAL: Duration = Duration::from_secs(15);

/// A persistent problem gets one Event in each such period. Kubernetes keeps Events for an hour.
const REPEAT_PERIOD_SECONDS: u64 = 30 * 60;

/// The limits on the Events of one pass. The rest wait for a later one.
const MAX_EVENTS: usize = 30;
const MAX_EVENTS_PER_NAMESPACE: usize = 10;

/// Decides which findings get an Event. It performs no I/O.
#[derive(Default)]
struct EventPlanner {
    /// The problems of the last pass by their hash, each with the period of its last Event.
    reported_periods: HashMap<u64, Option<u64>>,
}

/// Findings with the names of their Events, by namespace.
type EventPlan<'a> = BTreeMap<String, Vec<(String, &'a Finding)>>;

impl EventPlanner {
    /// An Event's name depends only on the problem and the period, so the API server rejects the
    /// copies that other discovery pods create.
    fn plan_events<'a>(
        &mut self,
        id: &ClusterId,
        findings: &'a [Finding],
        now_seconds: u64,
        find_namespace: impl Fn(&Finding) -> String,
    ) -> EventPlan<'a> {
        let previous_periods = std::mem::take(&mut self.reported_periods);
        let (mut plan, mut event_count) = (EventPlan::new(), 0);
        for finding in findings.iter().filter(|finding| finding.is_problem()) {
            let key = serde_json::json!([id.to_string(), finding.code, finding.subject]);
            let hash = xxhash_rust::xxh3::xxh3_64(key.to_string().as_bytes());
            // The offset spreads the repetitions of many problems over the period.
            let period = (now_seconds + hash % REPEAT_PERIOD_SECONDS) / REPEAT_PERIOD_SECONDS;
            let previous = previous_periods.get(&hash).copied();
            self.reported_periods.insert(hash, previous.flatten());
            if previous.is_some_and(|reported| reported != Some(period)) && event_count < MAX_EVENTS
            {
                let events = plan.entry(find_namespace(finding)).or_default();
                if events.len() < MAX_EVENTS_PER_NAMESPACE {
                    events.push((format!("{}.{hash:016x}.{period:x}", id.name), finding));
                    self.reported_periods.insert(hash, Some(period));
                    event_count += 1;
                }
            }
        }
        plan
    }
}

/// Creates the Events of the discovery pod `pod_name`, until the future is dropped.
pub async fn run_finding_event_loop(
    client: &Client,
    id: &ClusterId,
    registry: &BrokerRegistry,
    pod_name: &str,
) -> ! {
    let mut planner = EventPlanner::default();
    loop {
        sleep(PASS_INTERVAL).await;
        // Whoever may read Events may not read messages, so the scope has no keys.
        let diagnosis = diagnose_brokers(registry, Scope::default());
        let (owners, now) = (registry.get_owners(), UNIX_EPOCH.elapsed().unwrap_or_default());
        let plan = planner.plan_events(id, diagnosis.findings(), now.as_secs(), |finding| {
            let (topic, channel) = get_target(finding);
            let owner = topic.and_then(|topic| owners.find_owner(topic, channel));
            owner.unwrap_or(&id.namespace).to_owned()
        });
        for (namespace, entries) in plan {
            let targets = Vec::from_iter(entries.iter().map(|(_, finding)| get_target(finding)));
            let index = ResourceIndex::load(client, id, &namespace, &targets).await;
            let events = Api::namespaced(client.clone(), &namespace);
            for (name, finding) in entries {
                let regarding = index.find_regarded(get_target(finding));
                let mut finding = finding.clone();
                finding.add_nsqctl_flags(&id.list_nsqctl_flags(&namespace));
                let time = now.as_nanos() as u64;
                create_event(&events, &build_event(name, pod_name, time, &finding, regarding))
                    .await;
            }
        }
    }
}

fn get_target(finding: &Finding) -> Target<'_> {
    (finding.subject.topic.as_deref(), finding.subject.channel.as_deref())
}

fn build_event(
    name: String,
    pod_name: &str,
    time: u64,
    Finding { code, since, problem, fix, command, .. }: &Finding,
    regarding: ObjectReference,
) -> Event {
    let since = since.map(|time| format!(" (since {})", format_time(time))).unwrap_or_default();
    let mut note = format!("{problem}{since}. {fix}").replace(char::is_control, " ");
    let command = command.as_ref().map(|line| format!(" Command: {line}"));
    // A truncated command could select more messages than the complete one.
    let command = command.filter(|text| note.len() + text.len() <= MAX_NOTE_BYTES);
    note.extend(command);
    Event {
        type_: Some("Warning".to_owned()),
        reason: Some(format!("{code:?}")),
        action: Some("diagnose".to_owned()),
        ..build_base_event(name, pod_name, time, note, regarding)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use nsq_diagnosis::{FindingCode, Subject};

    use super::*;

    fn create_finding(code: FindingCode, topic: &str) -> Finding {
        Finding { subject: Subject::from_queue(topic, None), ..Finding::new(code, "", "") }
    }

    /// Runs one pass, in which a topic's namespace is its first letter, and returns the Events' names.
    fn run_pass(planner: &mut EventPlanner, findings: &[Finding], now_seconds: u64) -> Vec<String> {
        let id = ClusterId { namespace: "nsq".to_owned(), name: "main".to_owned() };
        let find_namespace = |finding: &Finding| get_target(finding).0.unwrap()[..1].to_owned();
        let plan = planner.plan_events(&id, findings, now_seconds, find_namespace);
        plan.into_values().flatten().map(|(name, _)| name).collect()
    }

    #[test]
    fn pods_choose_the_same_name_once_in_each_period() {
        let findings = [
            create_finding(FindingCode::TopicPaused, "a"),
            create_finding(FindingCode::RateLimited, "a"),
        ];
        let [first_names, second_names] = [0, 7].map(|offset| {
            let mut planner = EventPlanner::default();
            let times = (offset..4 * REPEAT_PERIOD_SECONDS).step_by(15);
            Vec::from_iter(times.flat_map(|time| run_pass(&mut planner, &findings, time)))
        });
        assert_eq!((first_names.len(), BTreeSet::from_iter(&first_names).len()), (5, 5));
        assert_eq!(first_names, second_names);
    }

    #[test]
    fn problem_of_a_single_pass_gets_no_event() {
        let (mut planner, findings) =
            (EventPlanner::default(), [create_finding(FindingCode::NoConsumer, "a")]);
        for pass in 0..6 {
            assert!(run_pass(&mut planner, &findings[..pass % 2], 0).is_empty());
        }
    }

    #[test]
    fn namespace_with_many_problems_is_limited_and_delays_no_other() {
        let topics = (0..25).map(|index| format!("a{index}")).chain(["b".to_owned()]);
        let findings =
            Vec::from_iter(topics.map(|topic| create_finding(FindingCode::NoChannel, &topic)));
        let mut planner = EventPlanner::default();
        let counts = [(); 5].map(|()| run_pass(&mut planner, &findings, 0).len());
        assert_eq!(counts, [0, 11, 10, 5, 0]);
    }
}
