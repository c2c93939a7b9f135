//! The findings on Kubernetes objects.

use nsq_diagnosis::{
    FindingCode, LocalAcksTopics, ObjectState, PodState, Readiness, ResourceState, SidecarState,
    UnboundClaim, Workload, diagnose_objects,
};
use nsq_settings::Acks;

use crate::fixture::*;

const CLUSTER_LABEL: &str = "kube-nsq.dev/cluster";
const NAMESPACE_LABEL: &str = "kube-nsq.dev/cluster-namespace";

fn create_state() -> ObjectState {
    let member_labels = vec![CLUSTER_LABEL, NAMESPACE_LABEL];
    ObjectState { namespace: "shop".to_owned(), member_labels, ..ObjectState::default() }
}

fn list_codes(state: &ObjectState, topic: Option<&str>) -> Vec<FindingCode> {
    diagnose_objects(state, topic).findings().iter().map(|finding| finding.code).collect()
}

#[test]
fn quota_is_reported_in_the_words_of_the_api_server_and_not_as_a_storage_class() {
    let message = r#"pods "main-hub-0" is forbidden: failed quota: team: must specify limits.cpu"#;
    let create_state_with_pods = |pod_count| ObjectState {
        hubs: Some(Workload {
            desired_count: 2,
            pod_count,
            creation_error: Some(message.to_owned()),
            ..Workload::default()
        }),
        unbound_claims: vec![UnboundClaim {
            storage_class: Some("fast".into()),
            ..Default::default()
        }],
        ..create_state()
    };
    let state = create_state_with_pods(0);
    assert_eq!(list_codes(&state, None), [PodsRejected, NoHub]);
    assert!(diagnose_objects(&state, None).findings()[0].problem.ends_with(message));
    // The Event outlives its cause.
    assert_eq!(list_codes(&create_state_with_pods(2), None), [NoHub, VolumeUnbound]);
}

#[test]
fn misspelled_label_and_label_as_annotation_are_found() {
    let to_map =
        |keys: &[&str]| keys.iter().map(|key| (key.to_string(), "main".to_owned())).collect();
    for (labels, annotations, expected) in [
        (&["kube-nsq.dev/clutser"][..], &[][..], Some((LabelMisspelled, CLUSTER_LABEL))),
        (&["kube-nsq.io/cluster"], &[], Some((LabelMisspelled, CLUSTER_LABEL))),
        (&["nsq.dev/cluster"], &[], Some((LabelMisspelled, CLUSTER_LABEL))),
        (&["kube-nsq.dev/inject"], &[], Some((LabelMisspelled, CLUSTER_LABEL))),
        (
            &[CLUSTER_LABEL, "kube-nsq.dev/clusterNamespace"],
            &[],
            Some((LabelMisspelled, NAMESPACE_LABEL)),
        ),
        (&[], &[CLUSTER_LABEL], Some((LabelAsAnnotation, CLUSTER_LABEL))),
        (&[CLUSTER_LABEL], &[NAMESPACE_LABEL], Some((LabelAsAnnotation, NAMESPACE_LABEL))),
        (&[CLUSTER_LABEL, NAMESPACE_LABEL], &[CLUSTER_LABEL], None),
        (
            &["app", "kubernetes.io/cluster", "cnpg.io/cluster"],
            &["kube-nsq.dev/sidecar-memory"],
            None,
        ),
    ] {
        let pod = PodState {
            labels: to_map(labels),
            annotations: to_map(annotations),
            ..PodState::default()
        };
        let diagnosis = diagnose_objects(&ObjectState { pods: vec![pod], ..create_state() }, None);
        let findings = diagnosis.findings().iter();
        let results =
            findings.map(|finding| (finding.code, finding.problem.rsplit(' ').next().unwrap()));
        assert_eq!(Vec::from_iter(results), Vec::from_iter(expected), "{labels:?} {annotations:?}");
    }
}

#[test]
fn topic_scope_omits_pods_and_the_resources_of_other_topics() {
    let create_resource = |topic: &str, readiness| ResourceState {
        kind: "Channel".to_owned(),
        name: "billing".to_owned(),
        topic: Some(topic.to_owned()),
        readiness,
    };
    let not_ready = Readiness::False { reason: String::new(), message: String::new(), since: None };
    let sidecars = [SidecarState::Missing, SidecarState::Down, SidecarState::Running];
    let state = ObjectState {
        pods: sidecars.map(|state| PodState { sidecar: Some(state), ..PodState::default() }).into(),
        resources: vec![
            create_resource("orders", not_ready),
            create_resource("mail", Readiness::Absent),
        ],
        ..create_state()
    };
    assert_eq!(list_codes(&state, None), [NoSidecar, SidecarDown, NotReady, NoOperator]);
    assert_eq!(list_codes(&state, Some("orders")), [NotReady]);
}

#[test]
fn local_acks_are_a_note_with_the_command_that_clears_them() {
    let diagnose_with = |default_acks| {
        let names = ["a", "e"].map(|name| (name.to_owned(), name.to_owned())).into();
        let local_acks = Some(LocalAcksTopics { default_acks, names });
        diagnose_objects(&ObjectState { local_acks, ..create_state() }, None)
    };
    assert!(diagnose_with(Acks::Local).findings().is_empty());
    let finding = get_only(diagnose_with(Acks::Hub).findings());
    assert_eq!(finding.severity, Severity::Note);
    assert_eq!(
        finding.command.unwrap(),
        r#"kubectl -n shop patch topics.kube-nsq.dev a e --type merge -p '{"spec":{"acks":null}}'"#
    );
}
