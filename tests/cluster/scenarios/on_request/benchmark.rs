//! Measures the control plane at several scales. It asserts the memory limit, but no timing.

mod readiness_watcher;
mod simulated_sidecars;

use std::env;
use std::net::Ipv4Addr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use nsq_broker_tests::HttpClient;
use nsq_cluster_tests::{
    DISCOVERY_SELECTOR, HUB_SELECTOR, Kubectl, OPERATOR_SELECTOR, Pod, Process, Scenario,
    wait_until,
};
use serde_json::{Value, json};

use self::readiness_watcher::ReadinessWatcher;
use self::simulated_sidecars::SimulatedSidecars;
use super::measurement::{
    CHANNELS_PER_TOPIC, build_pod, build_resource, build_topic_and_channels, find_processes,
    measure_median_ms, measure_peak_mib, print_measurement, sum_cpu_seconds,
};

/// The sizes at scale 1.
const TOPIC_COUNT: f64 = 500.0;
const BROKER_COUNT: f64 = 1000.0;
const UNRELATED_COUNT: f64 = 3000.0;

const FIRST_UNRELATED_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 245, 0, 1);
const MAX_PEAK_MIB: f64 = 64.0;

#[test]
#[ignore = "needs a cluster"]
fn control_plane_stays_within_its_memory_limit() {
    let scales = env::var("NSQ_TEST_SCALES").unwrap_or("0.1 1".to_owned());
    for scale in
        scales.split(' ').map(|scale| scale.parse().expect("NSQ_TEST_SCALES must list numbers"))
    {
        let peak = measure_at_scale(scale);
        assert!(
            scale > 1.0 || peak < MAX_PEAK_MIB,
            "a process used {peak:.1} MiB; the limit is {MAX_PEAK_MIB} MiB"
        );
    }
}

/// Runs the benchmark at `scale` and returns the highest peak memory, in MiB.
fn measure_at_scale(scale: f64) -> f64 {
    let [topic_count, broker_count, unrelated_count] =
        [TOPIC_COUNT, BROKER_COUNT, UNRELATED_COUNT].map(|count| (count * scale) as usize);
    let channel_count = topic_count * CHANNELS_PER_TOPIC;
    println!(
        "{topic_count} Topics, {channel_count} Channels, {broker_count} simulated brokers, and {unrelated_count} each \
         of unrelated pods and Secrets"
    );
    let operators = restart_operators();
    let scenario = Scenario::exclusive().start("{}", &["billing"]);
    scenario.deploy_producers(3, "--interval 1s");
    create_unrelated_objects(&scenario, unrelated_count);
    let discovery = scenario.wait_for_pods(DISCOVERY_SELECTOR, 2);
    let watched = [
        operators,
        find_processes(&discovery),
        find_processes(&scenario.wait_for_pods(HUB_SELECTOR, 2)),
    ];
    let [operators, discoveries, hubs] = &watched;

    let sidecars = SimulatedSidecars::start(&scenario, broker_count);
    scenario.wait_until_listed(2 + 3 + broker_count);
    measure_lookup(&discovery[0]);

    let readiness = ReadinessWatcher::watch(&scenario);
    let (before, start) = ([sum_cpu_seconds(operators), sum_cpu_seconds(hubs)], Instant::now());
    create(&scenario, (0..topic_count).flat_map(build_topic_and_channels));
    print_measurement(
        "kubectl create of all Topics and Channels",
        start.elapsed().as_secs_f64(),
        "s",
    );
    readiness.wait_for(2 + topic_count + channel_count);
    print_measurement("from its start until all are Ready", start.elapsed().as_secs_f64(), "s");
    print_measurement("the operator's CPU for that", sum_cpu_seconds(operators) - before[0], "s");
    print_measurement("both hubs' CPU for that", sum_cpu_seconds(hubs) - before[1], "s");
    let time_new_channel = |number| {
        let name = format!("one-more-{number}");
        create(&scenario, [build_resource("Channel", &name, json!({ "topic": "orders" }))]);
        readiness.wait_for(3 + topic_count + channel_count + number);
        readiness.get_time_to_ready(&name)
    };
    print_measurement(
        "one more Channel, until every broker has it (median)",
        measure_median_ms(9, time_new_channel),
        "ms",
    );
    measure_webhook(&scenario);

    // Both a deletion and a restart make the operator list all resources.
    scenario.run("delete channel/one-more-0");
    wait_until("the channel is removed from the ConfigMap", || {
        !scenario.run("get configmap/main-declarations -o json").contains("one-more-0")
    });
    let mut peaks = vec![("the operator", measure_peak_mib(operators))];
    let restarted = restart_operators();
    time_new_channel(9);
    peaks.extend([("a restarted operator", measure_peak_mib(&restarted))]);
    peaks.extend([("discovery", measure_peak_mib(discoveries))]);
    for (name, peak) in &peaks {
        print_measurement(&format!("peak memory of {name}"), *peak, "MiB");
    }
    print_measurement("peak memory of a hub", measure_peak_mib(hubs), "MiB");

    drop((sidecars, readiness));
    scenario.run(&format!("delete namespace {}", scenario.namespace));
    peaks.into_iter().map(|(_, peak)| peak).fold(0.0, f64::max)
}

fn measure_lookup(discovery: &Pod) {
    let (lookup, process) = (HttpClient::new(discovery.address(4161)), [discovery.find_process()]);
    let (before, interval) = (sum_cpu_seconds(&process), Duration::from_secs(10));
    sleep(interval);
    let cores = (sum_cpu_seconds(&process) - before) / interval.as_secs_f64();
    print_measurement(
        "discovery's CPU, with a report a second from each broker",
        cores * 1000.0,
        "millicores",
    );
    let time_lookup = |_| {
        let start = Instant::now();
        lookup.get("/lookup?topic=orders").assert_ok();
        start.elapsed()
    };
    print_measurement(
        "/lookup of a topic on every broker (median)",
        measure_median_ms(201, time_lookup),
        "ms",
    );
}

/// Reports the webhook's latency as the API server measures it.
fn measure_webhook(scenario: &Scenario) {
    let read_totals = || {
        let metrics = scenario.run("get --raw /metrics");
        ["sum", "count"].map(|total| {
            let name = format!("apiserver_admission_webhook_admission_duration_seconds_{total}");
            let lines = metrics.lines().filter(|line| line.starts_with(&name));
            lines.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum::<f64>()
        })
    };
    let before = read_totals();
    let pod = build_pod("joining", json!({ "kube-nsq.dev/cluster": "main" }));
    scenario.run_with_input("create --dry-run=server -f -", &pod.to_string().repeat(200));
    let after = read_totals();
    print_measurement(
        "the webhook (mean)",
        (after[0] - before[0]) / (after[1] - before[1]) * 1000.0,
        "ms",
    );
}

/// Creates unrelated pods and Secrets in the cluster's own namespace, so that every broker receives
/// the pods' addresses.
fn create_unrelated_objects(scenario: &Scenario, count: usize) {
    let build_pod_and_secret = |number| {
        let name = format!("unrelated-{number}");
        let secret = json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": { "name": name },
            "stringData": { "key": "x".repeat(4096) },
        });
        [build_pod(&name, json!({})), secret]
    };
    create(scenario, (0..count).flat_map(build_pod_and_secret));
    let build_pod_with_address = |number| {
        let mut pod = build_pod(&format!("unrelated-{number}"), json!({}));
        let address = Ipv4Addr::from_bits(FIRST_UNRELATED_ADDRESS.to_bits() + number as u32);
        pod["status"] = json!({ "podIP": address, "podIPs": [{ "ip": address }] });
        pod.to_string()
    };
    let statuses: String = (0..count).map(build_pod_with_address).collect();
    scenario.run_with_input("replace --subresource=status --validate=false -f -", &statuses);
}

/// Creates `objects` with the annotation that `kubectl apply` adds.
fn create(kubectl: &Kubectl, objects: impl IntoIterator<Item = Value>) {
    let text: String = objects.into_iter().map(|object| object.to_string()).collect();
    kubectl.run_with_input("create --save-config --validate=false -f -", &text);
}

/// Restarts the operator, which resets its peak memory, and returns the new processes.
fn restart_operators() -> Vec<Process> {
    let operator = Kubectl::for_operator();
    operator.run("rollout restart deployment/kube-nsq");
    operator.wait_for_rollout("deployment/kube-nsq");
    find_processes(&operator.wait_for_pods(OPERATOR_SELECTOR, 2))
}
