//! Gets the findings on a set of brokers, and formats them.

use std::time::UNIX_EPOCH;

use nsq_catalog::DesiredState;
use nsq_client::build_target;
use nsq_diagnosis::{
    BrokerState, ClusterState, Diagnosis, Finding, FindingCode, History, Scope, UnreachableBroker,
    diagnose, format_count, format_duration, format_time,
};
use nsq_peer::Report;
use nsq_settings::is_default;
use serde::Serialize;

use crate::broker_set::{BrokerSet, BrokerSource};
use crate::output::escape_for_terminal;
use crate::shards::{ShardsResponse, fetch_shards};

/// A diagnosis in `-o json`.
#[derive(Serialize)]
pub struct DiagnosisOutput<'a> {
    #[serde(rename = "findings")]
    problems: Vec<&'a Finding>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    notes: Vec<&'a Finding>,
    #[serde(skip_serializing_if = "is_default")]
    omitted_count: u64,
}

impl<'a> From<&'a Diagnosis> for DiagnosisOutput<'a> {
    fn from(diagnosis: &'a Diagnosis) -> Self {
        let (problems, notes) =
            diagnosis.findings().iter().partition(|finding| finding.is_problem());
        Self { problems, notes, omitted_count: diagnosis.omitted_count() }
    }
}

/// Returns the findings on `brokers`, or only on `topic`. It asks the servers that keep a history, and
/// falls back to `/stats`, which Go's nsqd and a cluster without discovery have too.
pub async fn fetch_diagnosis(
    brokers: &BrokerSet,
    topic: Option<&str>,
) -> anyhow::Result<Diagnosis> {
    let target = build_target("/findings", &Vec::from_iter(topic.map(|name| ("topic", name))));
    let mut diagnosis = fetch_from_lookup(brokers, &target).await;
    if diagnosis.is_none() && !matches!(brokers.source(), BrokerSource::Kubernetes(_)) {
        diagnosis = fetch_from_brokers(brokers, &target).await;
    }
    let diagnosis = match diagnosis {
        Some(diagnosis) => diagnosis,
        None => diagnose_stats(brokers, topic).await?,
    };
    Ok(diagnosis.with_nsqctl_flags(&brokers.list_flags()))
}

async fn fetch_from_lookup(brokers: &BrokerSet, target: &str) -> Option<Diagnosis> {
    for address in brokers.lookup_addresses() {
        let Ok(diagnosis) = brokers.http().get::<Diagnosis>(&address, target).await else {
            continue;
        };
        // A member's editors may read keys, but their requests cost a ticket.
        if let (BrokerSource::Kubernetes(cluster), Some(_)) = (brokers.source(), brokers.gateway())
            && diagnosis.findings().iter().any(|finding| finding.code == FindingCode::KeyBlocked)
            && let Ok(diagnosis) = brokers.http().get(&cluster.lookup_address(), target).await
        {
            return Some(diagnosis);
        }
        return Some(diagnosis);
    }
    None
}

/// Returns `None` unless all brokers are lone ones, which are independent and diagnose themselves.
async fn fetch_from_brokers(brokers: &BrokerSet, target: &str) -> Option<Diagnosis> {
    let addresses = brokers.list_addresses().await.ok()?;
    let (broker_count, mut diagnoses) = (addresses.len(), Vec::new());
    for (address, response) in brokers.fetch_from_each::<Diagnosis>(addresses, target).await {
        diagnoses.push(match broker_count {
            1 => response.ok()?,
            _ => response.ok()?.with_source(&nsq_flags::redact_address(&address)),
        });
    }
    // A topic needs to exist on only one of them.
    let lacks_topic = |diagnosis: &Diagnosis| {
        diagnosis.findings().iter().any(|finding| finding.code == FindingCode::NoTopic)
    };
    if !diagnoses.iter().all(lacks_topic) {
        diagnoses.retain(|diagnosis| !lacks_topic(diagnosis));
    }
    diagnoses.into_iter().reduce(|mut total, diagnosis| {
        total.merge(diagnosis);
        total
    })
}

async fn diagnose_stats(brokers: &BrokerSet, topic: Option<&str>) -> anyhow::Result<Diagnosis> {
    let snapshot = brokers.fetch_stats_with_clients(topic).await?;
    let (mut reports, mut unreachable_brokers) = (Vec::new(), Vec::new());
    for broker in snapshot.brokers() {
        let (name, error) = (broker.address().to_owned(), broker.error().map(str::to_owned));
        match broker.is_reachable() {
            true => reports.push(Report { name, disk_error: error, ..Report::default() }),
            false => unreachable_brokers.push(UnreachableBroker {
                name,
                namespace: None,
                is_hub: false,
                cause: error.unwrap_or_default(),
            }),
        }
    }
    // The topics are already summed, so any one report can carry them.
    if let Some(report) = reports.first_mut() {
        report.topics = snapshot.to_topic_reports();
    }
    let shards = fetch_shards(brokers).await;
    let no_shards = ShardsResponse::default();
    let ShardsResponse { shards: summaries, are_records_lost } =
        shards.as_ref().unwrap_or(&no_shards);
    let state = ClusterState {
        now: get_unix_time(),
        brokers: reports.iter().map(|report| BrokerState { namespace: None, report }).collect(),
        unreachable_brokers: &unreachable_brokers,
        desired_state: &DesiredState::default(),
        shards: summaries,
        are_records_lost: *are_records_lost,
    };
    let mut diagnosis = diagnose(&state, &History::default(), Scope { topic, ..Scope::default() });
    if let Err(error) = &shards {
        let fix = "Check that discovery is running, and read its log.";
        diagnosis.add(Finding::new(FindingCode::ShardsUnknown, format!("{error:#}"), fix));
    }
    Ok(diagnosis)
}

/// Formats the findings of `diagnosis` that satisfy `is_shown`, with a few lines for each.
pub fn format_diagnosis(diagnosis: &Diagnosis, is_shown: impl Fn(&Finding) -> bool) -> String {
    let mut lines = Vec::new();
    for finding in diagnosis.findings().iter().filter(|finding| is_shown(finding)) {
        let prefix = if finding.is_problem() { "" } else { "Note: " };
        lines.push(format!("{prefix}{:?}: {}", finding.code, finding.problem));
        lines.extend(finding.since.map(|time| {
            let age = format_duration(get_unix_time().saturating_sub(time));
            format!("  Since: {} ({age} ago)", format_time(time))
        }));
        lines.push(format!("  Fix: {}", finding.fix));
        lines.extend(finding.command.as_ref().map(|command| format!("  Command: {command}")));
    }
    if diagnosis.omitted_count() > 0 && diagnosis.findings().last().is_some_and(&is_shown) {
        let count = format_count(diagnosis.omitted_count(), "more finding");
        lines.push(format!("Omitted: {count}. Name a topic to see its own."));
    }
    lines.iter().map(|line| escape_for_terminal(line) + "\n").collect()
}

fn get_unix_time() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64
}
