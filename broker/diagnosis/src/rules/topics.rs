//! Finds messages that reach no channel, and checks each channel.

use std::collections::{BTreeMap, HashSet};

use bytesize::ByteSize;
use nsq_peer::StorageLimit;
use nsq_protocol::name::is_ephemeral;

use super::channels::{ChannelContext, describe_pause};
use super::{Context, LAG_THRESHOLD};
use crate::command::build_nsqctl_command;
use crate::summary::{TopicReports, TopicSummary};
use crate::text::format_backlog;
use crate::{Diagnosis, Finding, FindingCode, Subject, format_count};

/// Adds the findings on each topic of `reports`, and on its channels.
pub(super) fn check_topics(
    context: Context,
    reports: &BTreeMap<&str, TopicReports>,
    diagnosis: &mut Diagnosis,
) {
    let (mut channelless_findings, mut dead_letter_topics) = (Vec::new(), HashSet::new());
    for (name, reports) in reports {
        let topic = TopicSummary::new(reports);
        let findings = [
            describe_quota(context, name, reports),
            describe_topic_limit(name, reports),
            describe_backlog(context, name, &topic),
        ];
        for finding in findings.into_iter().flatten() {
            let finding = finding.with_subject(Subject::from_queue(name, None));
            match finding.code {
                FindingCode::NoChannel => channelless_findings.push((name, finding)),
                _ => diagnosis.add(finding),
            }
        }
        for (channel_name, channel) in &topic.channels {
            if context.scope.includes_queue(name, Some(channel_name)) {
                let channel = ChannelContext::new(context, (name, channel_name), channel);
                channel.collect_findings().for_each(|finding| diagnosis.add(finding));
                dead_letter_topics.extend(channel.find_used_dead_letter_topic());
            }
        }
    }
    // The findings on its channels' dead letters explain a dead-letter topic's backlog.
    channelless_findings.retain(|(name, _)| !dead_letter_topics.contains(**name));
    channelless_findings.into_iter().for_each(|(_, finding)| diagnosis.add(finding));
}

fn describe_quota(context: Context, name: &str, reports: &TopicReports) -> Option<Finding> {
    let mut hub_reports = reports.iter().filter(|(broker, _)| !broker.is_sidecar());
    hub_reports.find_map(|(broker, report)| match report.storage_limit.as_ref()? {
        // A namespace also sees a foreign topic in which it has a channel.
        StorageLimit::NamespaceQuota { namespace, .. }
            if !context.scope.may_see_namespace(Some(namespace.as_str())) =>
        {
            let problem = format!(
                "{} rejects publishes to the topic {name}, because its owner is at its disk quota",
                broker.describe(),
            );
            let fix = "Consume your channels of it, or contact its owner.";
            Some(Finding::new(FindingCode::QuotaExceeded, problem, fix))
        }
        StorageLimit::NamespaceQuota { namespace, used_bytes, limit_bytes } => {
            let problem = format!(
                "{} rejects publishes to the topic {name}, because the topics of the namespace \
                 {namespace} use {} of their quota of {}",
                broker.describe(),
                ByteSize(*used_bytes),
                ByteSize(*limit_bytes),
            );
            let fix = format!(
                "Consume or empty the deepest channels, or have spec.members.quotas.{namespace}.disk raised."
            );
            let command = build_nsqctl_command(&["status"], &[]);
            Some(Finding::new(FindingCode::QuotaExceeded, problem, fix).with_command(command))
        }
        StorageLimit::Disk { .. } | StorageLimit::TopicLimit { .. } => None,
    })
}

fn describe_topic_limit(name: &str, reports: &TopicReports) -> Option<Finding> {
    let mut hub_reports = reports.iter().filter(|(broker, _)| !broker.is_sidecar());
    hub_reports.find_map(|(broker, report)| {
        let StorageLimit::TopicLimit { is_channel, setting } = report.storage_limit.as_ref()?
        else {
            return None;
        };
        // The channel is not named, because another namespace may own it.
        let queue = if *is_channel { "one of its channels" } else { "its own queue" };
        let problem = format!(
            "{} rejects publishes to the topic {name}, because {queue} is at its limits.{setting}",
            broker.describe(),
        );
        let fix = format!("Consume that backlog, or raise spec.limits.{setting} of the Topic.");
        let command = build_nsqctl_command(&["status"], &[name]);
        Some(Finding::new(FindingCode::TopicFull, problem, fix).with_command(command))
    })
}

/// Explains the messages that wait in the topic itself.
fn describe_backlog(context: Context, name: &str, topic: &TopicSummary) -> Option<Finding> {
    let now = context.state.now;
    let format_waiting = || format_backlog(topic.depth, topic.oldest, now);
    let has_channel =
        topic.channels.iter().any(|(name, channel)| !is_ephemeral(name) && !channel.is_orphaned);
    if topic.is_paused {
        let problem = format!(
            "the topic {name} is paused, and holds {} that its channels have not received",
            format_count(topic.depth, "message")
        );
        let declared = context.state.desired_state.topics.get(name);
        let setting = declared.and_then(|topic| topic.settings.as_ref()?.paused);
        Some(describe_pause(FindingCode::TopicPaused, problem, &[name], setting))
    } else if topic.depth == 0 {
        None
    } else if !has_channel {
        let kind = if topic.channels.is_empty() { "channel" } else { "active, durable channel" };
        let problem = format!("the topic {name} has no {kind}, and holds {}", format_waiting());
        let fix = "Declare a Channel, or start a consumer. For dead letters, use nsqctl redrive.";
        let finding = Finding::new(FindingCode::NoChannel, problem, fix);
        Some(
            finding.with_since(topic.oldest).with_command(build_nsqctl_command(&["peek"], &[name])),
        )
    } else {
        let since = topic.oldest.filter(|time| now.saturating_sub(*time) > LAG_THRESHOLD)?;
        let problem = format!("the topic {name} waits for a hub to accept {}", format_waiting());
        let fix = "Fix the findings on hubs and shards, and check that sidecars reach port 4153.";
        Some(Finding::new(FindingCode::HandoffStalled, problem, fix).with_since(Some(since)))
    }
}
