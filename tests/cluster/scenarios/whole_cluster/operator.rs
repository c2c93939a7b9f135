//! The operator's lifecycle: idle behavior, failover, outages and reinstallation.

use std::fs;
use std::process::Command;
use std::time::Instant;

use nsq_cluster_tests::release::{get_chart_path, get_current_values, install};
use nsq_cluster_tests::{
    CleanupGuard, DISCOVERY_SELECTOR, HUB_SELECTOR, Kubectl, OPERATOR_SELECTOR, Scenario,
    assert_holds_for, get_repository_path, run_helm, wait_until,
};

use crate::load::{CHANNELS, Load};

fn dry_run_pod(scenario: &Scenario, labels: &str) -> Result<String, String> {
    scenario.try_run(&format!("run app --image=app --labels={labels} --dry-run=server -o json"), "")
}

/// Returns whether the webhook injects a sidecar into a member pod.
pub fn is_injection_working(scenario: &Scenario) -> bool {
    dry_run_pod(scenario, "kube-nsq.dev/cluster=main")
        .is_ok_and(|pod| pod.contains("--role=sidecar"))
}

#[test]
#[ignore = "needs a cluster"]
fn long_idle_operator_makes_no_writes() {
    let scenario = Scenario::exclusive().start("{}", CHANNELS);
    wait_until("earlier scenarios are deleted", || {
        scenario.list("nsqclusters --all-namespaces").len() == 1
    });
    scenario.wait_for_field("topic/orders", "/status/channels", 2);
    scenario.wait_for_field("topic/orders", "/status/brokers", 2);
    scenario.wait("nsqcluster/main", "condition=Replicated");
    scenario.wait("nsqcluster/main", "condition=Spread");
    // The API server also counts requests that change nothing. Except for lease renewals, only the
    // operator uses the APPLY verb.
    let list_apply_counters = || {
        let metrics = scenario.run("get --raw /metrics");
        let is_apply = |line: &&str| {
            line.starts_with("apiserver_request_total")
                && line.contains(r#"verb="APPLY""#)
                && !line.contains("leases")
        };
        metrics.lines().filter(is_apply).map(str::to_owned).collect::<Vec<_>>()
    };
    let before = list_apply_counters();
    assert!(before.iter().any(|line| line.contains("statefulsets")));
    let mut round = 0;
    assert_holds_for(12, "repeated reconciliation causes no writes", || {
        round += 1;
        scenario.run(&format!("annotate --overwrite nsqcluster/main round={round}"));
        list_apply_counters() == before
    });
}

#[test]
#[ignore = "needs a cluster"]
fn long_standby_replica_takes_over_from_a_stopped_leader() {
    let scenario = Scenario::exclusive().start("{}", &[]);
    let operator = Kubectl::for_operator();
    let get_lease_holder = || operator.get("lease/kube-nsq")["spec"]["holderIdentity"].take();
    let name = get_lease_holder();
    let leader = operator
        .wait_for_pods(OPERATOR_SELECTOR, 2)
        .into_iter()
        .find(|pod| name == pod.name)
        .unwrap();

    scenario.send_signal(&leader, "STOP");
    let (resume_guard, stop_time) =
        (CleanupGuard(|| scenario.send_signal(&leader, "CONT")), Instant::now());
    scenario.apply_resource("Channel", "billing", "{topic: orders}");
    scenario.wait("channel/billing", "condition=Ready");
    println!("the new leader made the channel Ready after {:?}", stop_time.elapsed());
    assert_ne!(get_lease_holder(), name);

    drop(resume_guard);
    wait_until("the old leader steps down", || {
        operator.run(&format!("logs {}", leader.name)).contains("lost the lease")
    });
    operator.wait_for_pods(OPERATOR_SELECTOR, 2);
}

#[test]
#[ignore = "needs a cluster"]
fn long_local_publishing_continues_while_hubs_discovery_and_operator_are_down() {
    let scenario = Scenario::exclusive().start("{defaultAcks: Local}", CHANNELS);
    let (load, operator) = (Load::start(&scenario), Kubectl::for_operator());
    let restore_guard = CleanupGuard(|| {
        operator.run("scale deployment/kube-nsq --replicas=2");
        operator.wait_for_pods(OPERATOR_SELECTOR, 2);
    });
    operator.run("scale deployment/kube-nsq --replicas=0");
    operator.wait_for_pods(OPERATOR_SELECTOR, 0);
    scenario.run("scale statefulset/main-hub deployment/main-discovery --replicas=0");
    scenario.wait_for_pods(HUB_SELECTOR, 0);
    scenario.wait_for_pods(DISCOVERY_SELECTOR, 0);

    let rejection = dry_run_pod(&scenario, "kube-nsq.dev/cluster=main").unwrap_err();
    assert!(rejection.contains("sidecar.kube-nsq.dev"), "{rejection}");
    dry_run_pod(&scenario, "joins=nothing").unwrap();
    assert_holds_for(30, "no publish fails", || {
        scenario.verifier.wait_for_more_acks(30, 3);
        scenario.verifier.list_failures().is_empty()
    });

    drop(restore_guard);
    scenario.wait_for_pods(HUB_SELECTOR, 2);
    load.assert_no_message_loss();
}

#[test]
#[ignore = "needs a cluster"]
fn long_crds_and_messages_survive_uninstalling_and_crds_upgrade_with_the_chart() {
    let scenario = Scenario::exclusive().start("{}", CHANNELS);
    let (load, values) = (Load::start(&scenario), get_current_values());
    let get_short_names =
        || scenario.get("crd/topics.kube-nsq.dev")["spec"]["names"]["shortNames"].take();
    let upgrade = CleanupGuard(|| install(&get_chart_path(), &values));

    let operator = Kubectl::for_operator();
    let image =
        operator.wait_for_pods(OPERATOR_SELECTOR, 2)[0].object["spec"]["containers"][0]["image"]
            .clone();
    let is_uninstalled = || !operator.exists("secret/kube-nsq") && !operator.exists("pods");

    run_helm(&["uninstall", "kube-nsq", "--wait"], "");
    wait_until("the operator is uninstalled", is_uninstalled);
    assert_eq!(scenario.list("nsq").len(), 4);
    scenario.verifier.wait_for_more_acks(150, 3);

    let read_file = |path| fs::read_to_string(get_repository_path(path)).unwrap();
    let released_image = concat!("kube-nsq:", env!("CARGO_PKG_VERSION"));
    let manifests =
        read_file("deploy/operator.yaml").replace(released_image, image.as_str().unwrap());
    operator.run_with_input("apply --dry-run=server -f -", &read_file("deploy/crds.yaml"));
    operator.apply(&manifests);
    wait_until("the plain manifests work too", || is_injection_working(&scenario));
    operator.run_with_input("delete -l app.kubernetes.io/name=kube-nsq -f -", &manifests);
    wait_until("the operator is uninstalled", is_uninstalled);

    let directory = tempfile::tempdir().unwrap();
    let old_chart = directory.path().join("older");
    assert!(
        Command::new("cp")
            .arg("-R")
            .arg(get_chart_path())
            .arg(&old_chart)
            .status()
            .unwrap()
            .success()
    );
    let crds = old_chart.join("files/crds.yaml");
    fs::write(&crds, fs::read_to_string(&crds).unwrap().replace("nsqtopic", "oldname")).unwrap();
    install(old_chart.to_str().unwrap(), &values);
    assert_eq!(get_short_names()[0], "oldname");

    drop(upgrade);
    assert_eq!(get_short_names()[0], "nsqtopic");
    assert!(is_injection_working(&scenario));
    load.assert_no_message_loss();
}

#[test]
#[ignore = "needs a cluster"]
fn long_five_hundred_topics_and_two_thousand_channels_become_ready() {
    let scenario = Scenario::exclusive().start("{}", &[]);
    let build_topic = |number| {
        let topic = format!("a-topic-with-a-rather-long-name-{number}");
        let channels = (0..4).map(|index| {
            Scenario::build_manifest(
                "Channel",
                &format!("{topic}-channel-{index}"),
                &format!("{{topic: {topic}}}"),
            )
        });
        Scenario::build_manifest("Topic", &topic, "{cluster: main}") + &channels.collect::<String>()
    };
    let start = Instant::now();
    scenario.run_with_input(
        "create --validate=false -f -",
        &(0..500).map(build_topic).collect::<String>(),
    );
    let creation_duration = start.elapsed();
    wait_until("all resources are Ready", || {
        scenario.run("get topics,channels --no-headers").matches("Synced").count() == 2501
    });
    println!("created after {creation_duration:?}, and all ready after {:?}", start.elapsed());

    assert_eq!(
        scenario.create_lookup_client().get("/topics").json()["topics"].as_array().unwrap().len(),
        501
    );
    scenario.run(&format!("delete namespace {}", scenario.namespace));
}
