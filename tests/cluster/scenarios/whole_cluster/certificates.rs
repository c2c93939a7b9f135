//! Certificates expire within seconds here, so they are renewed many times and both CAs are
//! rotated.

use std::collections::HashSet;
use std::fs;
use std::process::Command;
use std::sync::mpsc;
use std::time::Duration;

use nsq_cluster_tests::release::{get_chart_path, get_current_values, install};
use nsq_cluster_tests::{
    CleanupGuard, DISCOVERY_SELECTOR, HUB_SELECTOR, Kubectl, OPERATOR_SELECTOR, Pod, Scenario,
    wait_until,
};
use tempfile::NamedTempFile;

use super::operator::is_injection_working;
use crate::load::{CHANNELS, Load};

/// The API server reuses its connections, so only a new connection shows the current certificate.
fn assert_webhook_certificate_is_valid() {
    let (operator, bundle) = (Kubectl::for_operator(), NamedTempFile::new().unwrap());
    let template = "{{range.webhooks}}{{.clientConfig.caBundle|base64decode}}{{end}}";
    let trusted_cas = operator
        .run(&format!("get mutatingwebhookconfiguration/kube-nsq -o go-template={template}"));
    fs::write(&bundle, trusted_cas).unwrap();
    let handshake = Command::new("openssl")
        .args(["s_client", "-verify_return_error", "-verify_hostname", "kube-nsq.kube-nsq.svc"])
        .args(["-connect", &operator.get_service_address("kube-nsq", 443).to_string(), "-CAfile"])
        .arg(bundle.path())
        .output()
        .unwrap();
    assert!(handshake.status.success(), "{}", String::from_utf8_lossy(&handshake.stderr));
}

/// Runs `action` while annotating all pods every second. A kubelet otherwise refreshes a mounted
/// Secret only once per minute.
fn run_with_fast_secret_refresh(kubectl: &Kubectl, action: impl FnOnce()) {
    let (stop_sender, stop_receiver) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let interval = Duration::from_secs(1);
            while stop_receiver.recv_timeout(interval) == Err(mpsc::RecvTimeoutError::Timeout) {
                let round = fastrand::u32(..);
                kubectl.try_run(&format!("annotate --overwrite pods --all round={round}"), "").ok();
            }
        });
        let _stop_sender = stop_sender;
        action();
    });
}

fn get_restart_count(pod: &Pod) -> u64 {
    let status = &pod.object["status"];
    let broker = &status.get("initContainerStatuses").unwrap_or(&status["containerStatuses"])[0];
    broker["restartCount"].as_u64().unwrap()
}

#[test]
#[ignore = "needs a cluster"]
fn long_certificates_and_cas_rotate_under_load_without_restarts() {
    let (scenario, operator, values) =
        (Scenario::exclusive(), Kubectl::for_operator(), get_current_values());
    let _restore = CleanupGuard(|| {
        install(&get_chart_path(), &values);
        wait_until("the default certificate lifetime is restored", || {
            operator.run(&format!("logs -l {OPERATOR_SELECTOR}")).contains("issued")
        });
    });
    install(&get_chart_path(), &format!("{values}\ncertificateLifetime: 10s"));
    let original_ca = operator.read_secret("kube-nsq", "ca.crt");
    operator.run("delete secret/kube-nsq --wait=false");
    operator.wait("secret/kube-nsq", "create");
    let first_webhook_ca = operator.read_secret("kube-nsq", "ca.crt");
    assert_ne!(first_webhook_ca, original_ca);

    run_with_fast_secret_refresh(&scenario, || {
        let spec = "{tls: {mode: Optional}, hubs: {replicas: 1}, discovery: {replicas: 1}}";
        scenario.start_cluster(spec, &[CHANNELS, &["secure"]].concat());
        let first_ca = scenario.read_secret("main-sidecars", "ca.crt");
        wait_until("the webhook's new CA is trusted", || is_injection_working(&scenario));
        let load = Load::start(&scenario);
        let hub = scenario.wait_for_pods(HUB_SELECTOR, 1).remove(0);

        let mut certificates = HashSet::new();
        wait_until("both CAs are retired", || {
            assert!(is_injection_working(&scenario));
            assert_webhook_certificate_is_valid();
            certificates.insert(scenario.read_secret("main-hub", "tls.crt"));
            !scenario.read_secret("main-sidecars", "ca.crt").contains(&first_ca)
                && !operator.read_secret("kube-nsq", "ca.crt").contains(&first_webhook_ca)
        });
        assert!(certificates.len() > 3);

        // The new hub, discovery pod and client have never trusted the first CA.
        scenario.run("scale nsqcluster/main --replicas=2");
        scenario.run(&format!("delete pods -l {DISCOVERY_SELECTOR} --wait=false"));
        let ca = NamedTempFile::new().unwrap();
        fs::write(&ca, scenario.read_secret("main-sidecars", "ca.crt")).unwrap();
        let tls_consumer =
            scenario.start_consumer("secure", &format!("--ca {}", ca.path().display()));
        for broker in load.producers.iter().chain([&hub]) {
            wait_until(
                "the broker has a link to the new hub and serves the client over TLS",
                || {
                    broker.create_http_client().get("/metrics").body.contains("\nnsq_hub_links 2\n")
                        && broker.get_channel_stats("secure")["clients"][0]["tls"] == true
                },
            );
        }
        let discovery = scenario.wait_for_pods(DISCOVERY_SELECTOR, 1).remove(0);
        wait_until("discovery lists all brokers", || discovery.list_brokers("orders").len() == 5);

        let brokers =
            [scenario.wait_for_pods(HUB_SELECTOR, 2), scenario.wait_for_pods("app=producer", 3)]
                .concat();
        assert!(brokers.iter().all(|pod| get_restart_count(pod) == 0));
        assert_eq!(brokers[0].object["metadata"]["uid"], hub.object["metadata"]["uid"]);
        assert_eq!(scenario.verifier.list_failures(), [""; 0]);
        load.assert_no_message_loss();
        tls_consumer.wait_for_all(&scenario.verifier);
    });
}
