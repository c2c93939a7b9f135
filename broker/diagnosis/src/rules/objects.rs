//! Finds problems with the hubs' and discovery's pods, volume claims, members and custom resources.

use nsq_settings::Acks;

use super::labels::check_labels;
use crate::command::build_kubectl_command;
use crate::{
    Diagnosis, Finding, FindingCode, LocalAcksTopics, ObjectState, PodState, Readiness,
    ResourceState, SidecarState, Subject, UnboundClaim, Workload,
};

/// Returns the findings on `state`, or only those that concern `topic`.
pub fn diagnose_objects(state: &ObjectState, topic: Option<&str>) -> Diagnosis {
    let (namespace, mut findings) = (state.namespace.as_str(), Vec::new());
    if let Some(hubs) = &state.hubs {
        let problem = "no hub is ready, so sidecars cannot hand their messages off";
        findings.extend(check_workload(namespace, hubs, "hub", (FindingCode::NoHub, problem)));
    }
    if let Some(discovery) = &state.discovery {
        let problem = "no discovery pod is ready, so consumers find no new broker";
        let outage = (FindingCode::NoDiscovery, problem);
        findings.extend(check_workload(namespace, discovery, "discovery", outage));
    }
    // A claim can wait for its pod, so one without a warning is no evidence against its class.
    let are_hubs_rejected = state.hubs.as_ref().and_then(find_creation_error).is_some();
    let claims =
        state.unbound_claims.iter().filter(|claim| !are_hubs_rejected || claim.warning.is_some());
    findings.extend(claims.map(|claim| describe_claim(namespace, claim)));
    for pod in state.pods.iter().filter(|_| topic.is_none()) {
        let pod_findings =
            check_sidecar(pod).into_iter().chain(check_labels(pod, &state.member_labels));
        findings.extend(pod_findings);
    }
    let is_included = |name: &str| topic.is_none_or(|topic| topic == name);
    let resources =
        state.resources.iter().filter(|resource| resource.topic.as_deref().is_none_or(is_included));
    findings.extend(resources.filter_map(|resource| check_readiness(namespace, resource)));
    findings.extend(
        state.local_acks.as_ref().and_then(|topics| check_acks(namespace, topics, is_included)),
    );

    let mut diagnosis = Diagnosis::default();
    findings.into_iter().for_each(|finding| diagnosis.add(finding));
    diagnosis
}

fn find_creation_error(workload: &Workload) -> Option<&str> {
    workload.creation_error.as_deref().filter(|_| workload.pod_count < workload.desired_count)
}

/// `outage` is the code and the problem to report if no pod is ready.
fn check_workload(
    namespace: &str,
    workload: &Workload,
    name: &str,
    (code, problem): (FindingCode, &str),
) -> impl Iterator<Item = Finding> {
    let rejection = find_creation_error(workload).map(|error| {
        let Workload { pod_count, desired_count, .. } = workload;
        let problem = format!(
            "{pod_count} of {desired_count} {name} pods exist, because the API server rejects the \
             next: {error}"
        );
        let fix = "Raise the quota or change the policy that the message names, or adapt the \
                   NsqCluster's resources to it.";
        let command = build_kubectl_command(namespace, &["describe", "resourcequotas,limitranges"]);
        Finding::new(FindingCode::PodsRejected, problem, fix).with_command(command)
    });
    let outage = (workload.ready_count == 0).then(|| match rejection {
        Some(_) => Finding::new(code, problem, "Let the API server create the pods."),
        None => Finding::new(code, problem, "Find the cause in the pods' Events.").with_command(
            build_kubectl_command(namespace, &["describe", "pods", "-l", &workload.selector]),
        ),
    });
    rejection.into_iter().chain(outage)
}

fn describe_claim(namespace: &str, claim: &UnboundClaim) -> Finding {
    let warning = claim.warning.as_ref().map(|warning| format!(": {warning}")).unwrap_or_default();
    let problem = format!("the hub's volume claim {} is not bound{warning}", claim.name);
    let fix = match &claim.storage_class {
        Some(class) => format!("Check that the StorageClass {class} exists and can provision."),
        None => "Set a default StorageClass.".to_owned(),
    };
    Finding::new(FindingCode::VolumeUnbound, problem, fix)
        .with_since(claim.creation_time)
        .with_command(build_kubectl_command(namespace, &["describe", "pvc", &claim.name]))
}

fn check_sidecar(pod: &PodState) -> Option<Finding> {
    let PodState { namespace, name, .. } = pod;
    let (finding, verb) = match pod.sidecar? {
        SidecarState::Running => return None,
        SidecarState::Missing => {
            let problem = format!("the pod {namespace}/{name} has the label, but no sidecar");
            let fix = "The label takes effect only when a pod is created. Put it in the pod's \
                       template, and replace the pod.";
            (Finding::new(FindingCode::NoSidecar, problem, fix), "delete")
        }
        SidecarState::Down => {
            let problem = format!("the sidecar of the pod {namespace}/{name} is not running");
            let fix = "Find the cause in the pod's Events.";
            (Finding::new(FindingCode::SidecarDown, problem, fix), "describe")
        }
    };
    Some(finding.with_command(build_kubectl_command(namespace, &[verb, "pod", name])))
}

fn check_readiness(namespace: &str, resource: &ResourceState) -> Option<Finding> {
    let ResourceState { kind, name, topic, readiness } = resource;
    let finding = match readiness {
        Readiness::True => return None,
        Readiness::False { reason, message, since } => {
            let fix = match reason.as_str() {
                "TopicNotFound" => "Create that Topic, or correct spec.topic.",
                "NameConflict" => "Delete one of the two resources.",
                "DiscoveryUnreachable" => "Let the operator reach discovery on port 4161.",
                _ => "Fix the cause in the condition's message, and any other reported problem.",
            };
            let problem = format!("the {kind} {name} is not Ready: {message}");
            let resource_type = format!("{}s.kube-nsq.dev", kind.to_lowercase());
            Finding::new(FindingCode::NotReady, problem, fix)
                .with_since(*since)
                .with_command(build_kubectl_command(namespace, &["describe", &resource_type, name]))
        }
        Readiness::Absent => {
            let problem = format!("the operator has not reconciled the {kind} {name}");
            let command = "kubectl get pods -A -l app.kubernetes.io/name=kube-nsq";
            Finding::new(FindingCode::NoOperator, problem, "Check that it is running.")
                .with_command(Some(command.to_owned()))
        }
    };
    Some(finding.with_subject(Subject { topic: topic.clone(), ..Subject::default() }))
}

fn check_acks(
    namespace: &str,
    LocalAcksTopics { default_acks, names }: &LocalAcksTopics,
    is_included: impl Fn(&str) -> bool,
) -> Option<Finding> {
    let names = names.iter().filter(|(_, topic)| is_included(topic));
    let names = Vec::from_iter(names.map(|(resource, _)| resource.as_str()));
    if names.is_empty() || *default_acks == Acks::Local {
        return None;
    }
    let problem = format!(
        "these Topics have acks: Local, which release 0.1.0 stored by default, so they can lose \
         acknowledged messages: {}",
        names.join(", ")
    );
    let fix = format!("To use the cluster's default, {default_acks:?}, clear the field.");
    let patch = ["--type", "merge", "-p", r#"{"spec":{"acks":null}}"#];
    let words = [&["patch", "topics.kube-nsq.dev"], &names[..], &patch].concat();
    let command = build_kubectl_command(namespace, &words);
    Some(Finding::new(FindingCode::LocalAcks, problem, fix).with_command(command))
}
