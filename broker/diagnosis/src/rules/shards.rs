//! Finds lost records, unavailable and under-replicated shards, and failed replicas.

use nsq_peer::ShardSummary;

use super::Context;
use crate::command::build_nsqctl_command;
use crate::shard_state::list_missing_hubs;
use crate::{
    Diagnosis, Finding, FindingCode, ShardState, Subject, classify_shard, find_newest_replica,
    format_hubs,
};

/// Adds the findings on replication.
pub(super) fn check_shards(Context { state, scope, .. }: Context, diagnosis: &mut Diagnosis) {
    if state.are_records_lost {
        let problem = "the shards' records are lost, so no shard starts or fails over";
        let fix = "Start every hub. Discovery rebuilds the records from their reports.";
        diagnosis.add(Finding::new(FindingCode::RecordsLost, problem, fix));
    }
    // A shard that a scale-down has removed has no desired hubs.
    for summary in state.shards.iter().filter(|summary| !summary.desired_hubs.is_empty()) {
        let shard = summary.shard;
        // Leaders and in-sync sets are derived from the records.
        let state_finding = describe_state(summary).filter(|_| !state.are_records_lost);
        let replica_findings = summary.replicas.iter().filter_map(|replica| {
            let (hub, error) = (replica.hub, replica.error.as_ref()?);
            let mut problem = format!("the replica of shard {shard} on hub {hub} has failed");
            // The error can have the path of another tenant's topic.
            if scope.tenant.is_none() {
                problem += &format!(": {error}");
            }
            let fix = "If it does not fit, raise spec.hubs.storage.size, consume the backlog, or \
                       lower spec.hubs.replicationFactor.";
            Some(Finding::new(FindingCode::ReplicaFailed, problem, fix))
        });
        for finding in state_finding.into_iter().chain(replica_findings) {
            diagnosis
                .add(finding.with_subject(Subject { shard: Some(shard), ..Subject::default() }));
        }
    }
}

fn describe_state(summary: &ShardSummary) -> Option<Finding> {
    let (shard, missing_hubs) = (summary.shard, format_hubs(&list_missing_hubs(summary)));
    Some(match classify_shard(summary) {
        ShardState::InSync => return None,
        ShardState::Degraded => Finding::new(
            FindingCode::UnderReplicated,
            format!("shard {shard} has no reachable in-sync replica on {missing_hubs}"),
            format!("Check the pod and log of {missing_hubs}. A running hub catches up by itself."),
        ),
        ShardState::NoQuorum => Finding::new(
            FindingCode::NoQuorum,
            format!(
                "shard {shard} commits no writes until its leader reaches {} in-sync replicas",
                summary.min_in_sync
            ),
            "Start the hubs that are down, and check that hubs reach each other on port 4153.",
        ),
        ShardState::LeaderPending => Finding::new(
            FindingCode::LeaderPending,
            format!("shard {shard} is starting or failing over, so its messages are not counted"),
            "If this persists, check that the hubs are running, and that discovery reaches the \
             Kubernetes API.",
        ),
        ShardState::NoLeader => describe_missing_leader(summary),
    })
}

fn describe_missing_leader(summary: &ShardSummary) -> Finding {
    let shard = summary.shard.to_string();
    let problem = format!(
        "shard {shard} has no leader and no reachable in-sync replica, so its messages are neither \
         delivered nor counted"
    );
    let mut fix = format!("Restore {} with its data.", format_hubs(&summary.in_sync_hubs));
    let candidate = find_newest_replica(summary).filter(|_| summary.should_suggest_promotion());
    let command = candidate.and_then(|replica| {
        fix += " If that data is permanently lost, promote an out-of-sync replica, which loses the \
                messages that it lacks.";
        build_nsqctl_command(
            &["promote", "--shard", &shard, "--hub", &replica.hub.to_string()],
            &[],
        )
    });
    Finding::new(FindingCode::NoLeader, problem, fix).with_command(command)
}
