//! Finds pods that were meant to join a cluster, but whose label is misspelled or is an annotation.

use crate::command::build_kubectl_command;
use crate::{Finding, FindingCode, PodState};

/// It covers another top-level domain, as in `kube-nsq.io/cluster`.
const MAX_EDIT_DISTANCE: usize = 3;

/// Returns a finding for each of `expected_keys` that `pod` lacks, but has a near match of.
pub(super) fn check_labels(pod: &PodState, expected_keys: &[&str]) -> Vec<Finding> {
    let PodState { namespace, name, labels, annotations, .. } = pod;
    let labels_and_annotations = [
        (labels, FindingCode::LabelMisspelled, "label"),
        (annotations, FindingCode::LabelAsAnnotation, "annotation"),
    ];
    let mut findings = Vec::new();
    for (entries, code, kind) in labels_and_annotations {
        for key in entries.keys() {
            let expected =
                find_intended_key(key, expected_keys, code == FindingCode::LabelMisspelled);
            let Some(expected) = expected.filter(|expected| !labels.contains_key(*expected)) else {
                continue;
            };
            let problem = format!(
                "the pod {namespace}/{name} has the {kind} {key}, which has no effect, instead of \
                 the label {expected}"
            );
            let fix = format!(
                "Put {expected} under metadata.labels of the pod's template. It takes effect only \
                 when a pod is created."
            );
            let command = build_kubectl_command(namespace, &["describe", "pod", name]);
            findings.push(
                Finding::new(code, problem, fix)
                    .with_since(pod.creation_time)
                    .with_command(command),
            );
        }
    }
    findings
}

/// Returns the nearest of `expected_keys`, if `key` is near it or is an unknown label of its domain.
fn find_intended_key<'a>(key: &str, expected_keys: &[&'a str], is_label: bool) -> Option<&'a str> {
    let key = key.to_lowercase();
    // This skips nearly every key without computing a distance.
    if !key.starts_with('k') && !key.contains("nsq") {
        return None;
    }
    let distances =
        expected_keys.iter().map(|expected| (strsim::osa_distance(&key, expected), *expected));
    let (distance, expected) = distances.min()?;
    let (domain, name) = expected.split_once('/')?;
    let is_near =
        distance <= MAX_EDIT_DISTANCE || key.contains("nsq") && key.ends_with(&format!("/{name}"));
    (is_near || is_label && key.starts_with(domain)).then_some(expected)
}
