//! What a diagnosis of one topic shows, and what a tenant sees.

use nsq_diagnosis::Tenant;
use nsq_peer::StorageLimit;

use crate::brokers::{create_disk_limit, create_full_cluster};
use crate::fixture::*;

#[test]
fn topic_scope_omits_the_faults_of_other_topics() {
    let create_unconsumed = |name, depth| {
        create_topic(name, vec![ChannelReport { consumers: 0, ..create_channel("c", depth) }])
    };
    let mut cluster =
        Cluster::new(vec![create_unconsumed("clicks", 9), create_unconsumed("orders", 0)]);
    let sidecar = create_sidecar("app", vec![create_unconsumed("clicks", 0)]);
    cluster.reports.push(Report { disk_error: Some("cannot write".to_owned()), ..sidecar });
    let diagnose_topic =
        |name| cluster.diagnose_within(Scope { topic: Some(name), ..Scope::default() });

    let finding = get_only(diagnose_topic("orders").findings());
    assert_eq!(
        (finding.severity, finding.subject.topic.as_deref()),
        (Severity::Note, Some("orders"))
    );
    assert_eq!(diagnose_topic("clicks").findings().len(), 2);
    assert_eq!(get_only(diagnose_topic("absent").findings()).code, NoTopic);
}

#[test]
fn tenant_sees_its_own_queues_and_sidecars_and_the_hubs_without_foreign_names() {
    let mut cluster = create_full_cluster(create_disk_limit(None));
    let hub = &mut cluster.reports[0];
    hub.disk_error = Some("cannot write to topic orders".to_owned());
    for topic in &mut hub.topics {
        let channels = ["own", "foreign"]
            .map(|name| ChannelReport { paused: true, ..create_channel(name, 1) });
        topic.channels = channels.into();
    }
    cluster
        .reports
        .push(Report { disk_error: Some("I/O error".into()), ..create_sidecar("app", Vec::new()) });
    let is_visible =
        |topic: &str, channel: Option<&str>| topic == "mail" && channel != Some("foreign");

    for (namespace, expected) in [
        ("bank", &[BrokerUnhealthy, DiskFilling, ChannelPaused][..]),
        ("shop", &[BrokerUnhealthy, BrokerUnhealthy, DiskFilling, ChannelPaused]),
    ] {
        let tenant = Some(Tenant { namespace, is_visible: &is_visible });
        let diagnosis = cluster.diagnose_within(Scope { tenant, ..Scope::default() });
        assert_eq!(
            Vec::from_iter(diagnosis.findings().iter().map(|finding| finding.code)),
            expected
        );
        let text = serde_json::to_string(&diagnosis).unwrap();
        assert!(text.contains("your largest topics: mail 1.0 MiB"), "{text}");
        assert!(
            ["orders", "clicks", "audit", "foreign"].iter().all(|name| !text.contains(name)),
            "{text}"
        );
    }
}

#[test]
fn only_the_owner_of_a_topic_sees_the_values_of_its_quota() {
    let limit = StorageLimit::NamespaceQuota {
        namespace: "shop".into(),
        used_bytes: MIB,
        limit_bytes: MIB,
    };
    let cluster = create_full_cluster(Some(limit));
    let is_visible = |topic: &str, _: Option<&str>| topic == "orders";
    for (namespace, is_owner) in [("shop", true), ("bank", false)] {
        let tenant = Some(Tenant { namespace, is_visible: &is_visible });
        let diagnosis = cluster.diagnose_within(Scope { tenant, ..Scope::default() });
        let finding = &diagnosis.findings()[0];
        assert_eq!(finding.code, QuotaExceeded);
        assert_eq!(finding.problem.contains("shop use 1.0 MiB"), is_owner, "{finding:?}");
    }
}
