//! Finds brokers that are missing, unreachable or unhealthy.

use super::Context;
use crate::command::build_kubectl_command;
use crate::text::truncate_text;
use crate::{BrokerState, Diagnosis, Finding, FindingCode, Subject, UnreachableBroker};

/// Adds the findings on the brokers' processes.
pub(super) fn check_brokers(context: Context, diagnosis: &mut Diagnosis) {
    let Context { state, scope, .. } = context;
    if state.brokers.is_empty() && state.unreachable_brokers.is_empty() {
        let fix = "Start one, or check that it registers with lookup.";
        diagnosis.add(Finding::new(FindingCode::NoBroker, "lookup lists no broker", fix));
    }
    for broker in state.unreachable_brokers {
        // An unreachable sidecar's topics are unknown.
        let is_sidecar = !broker.is_hub && broker.namespace.is_some();
        let is_in_scope =
            scope.topic.is_none() && scope.may_see_namespace(broker.namespace.as_deref());
        if !is_sidecar || is_in_scope {
            diagnosis.add(describe_unreachable(broker));
        }
    }
    for broker in &state.brokers {
        if let Some(error) = &broker.report.disk_error
            && scope.includes_broker(broker)
        {
            // A hub's error can name another tenant's topic.
            let is_hidden = scope.tenant.is_some() && !broker.is_sidecar();
            let error = if is_hidden { "a disk error" } else { truncate_text(error) };
            diagnosis.add(describe_unhealthy(broker, error));
        }
    }
}

fn describe_unreachable(broker: &UnreachableBroker) -> Finding {
    let problem = format!("{} is unreachable: {}", broker.describe(), broker.cause);
    let fix = match broker.is_hub {
        true => "Find out why it is not running. Its shards fail over to their in-sync replicas.",
        false => "Check that it is running, and read its log.",
    };
    let command = (broker.namespace.as_ref())
        .and_then(|namespace| build_kubectl_command(namespace, &["describe", "pod", &broker.name]));
    Finding::new(FindingCode::BrokerUnreachable, problem, fix)
        .with_subject(Subject::from_broker(&broker.name))
        .with_command(command)
}

fn describe_unhealthy(broker: &BrokerState, error: &str) -> Finding {
    let name = &broker.report.name;
    let fix = "Repair its volume, or free space on it. Its log has the cause, and it retries.";
    let command = (broker.namespace)
        .and_then(|namespace| build_kubectl_command(namespace, &["logs", name, "-c", "nsqd"]));
    Finding::new(
        FindingCode::BrokerUnhealthy,
        format!("{} reports {error}", broker.describe()),
        fix,
    )
    .with_subject(Subject::from_broker(name))
    .with_command(command)
}
