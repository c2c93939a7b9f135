//! Measures the allowlist with thousands of pods, which are never scheduled and only claim an
//! address. No packet is sent to those addresses. It asserts no timing.

use std::net::{IpAddr, Ipv4Addr};
use std::thread::sleep;
use std::time::{Duration, Instant};

use nsq_broker_tests::Client;
use nsq_cluster_tests::{
    ApiClient, DISCOVERY_SELECTOR, HUB_SELECTOR, Pod, Process, RUNNER_POD, Scenario, wait_until,
};
use serde_json::{Value, json};

use super::measurement::{
    build_pod, find_processes, measure_median_ms, measure_peak_mib, print_measurement,
    sum_cpu_seconds,
};

const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 245, 0, 1);
const PODS_PER_SERVICE_ACCOUNT: usize = 10;
/// A hub checks each of its open connections after each change.
const CONNECTION_COUNT: usize = 200;
const CHANGE_COUNT: usize = 20;
/// Above discovery's interval between allowlists, so that no two changes share one.
const CHANGE_INTERVAL: Duration = Duration::from_millis(400);

#[test]
#[ignore = "needs a cluster"]
fn allowlist_identifies_a_client_among_many_pods() {
    let scenario = Scenario::exclusive().start("{}", &[]);
    let (api, mut pod_count) = (ApiClient::connect(&scenario.namespace), 0);
    let hub = scenario.wait_for_pods(HUB_SELECTOR, 2).remove(0);
    let hub_process = [hub.find_process()];
    for count in std::env::var("NSQ_TEST_PODS").unwrap_or("0 1000 10000".to_owned()).split(' ') {
        let indexes = pod_count..count.parse().expect("NSQ_TEST_PODS must list ascending numbers");
        pod_count = indexes.end;
        let first_indexes = indexes.clone().filter(|index| index % PODS_PER_SERVICE_ACCOUNT == 0);
        api.create_all(first_indexes.map(|index| {
            let metadata = json!({ "name": format_account_name(index) });
            json!({ "apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata })
        }));
        api.create_all(indexes.clone().map(|index| {
            let mut pod = build_pod(&format!("pod-{index}"), json!({}));
            pod["spec"]["serviceAccountName"] = json!(format_account_name(index));
            pod
        }));
        api.patch_statuses(
            indexes.map(|index| build_status(&format!("pod-{index}"), get_address(index))),
        );

        println!("{pod_count} pods, {PODS_PER_SERVICE_ACCOUNT} for each ServiceAccount");
        let discovery = measure_full_list(&scenario, &hub, &hub_process);
        measure_connection(&hub);
        measure_changes(
            &api,
            &scenario,
            &hub,
            [("discovery", &discovery[..1]), ("a hub", &hub_process)],
        );
        print_measurement("peak memory of discovery", measure_peak_mib(&discovery), "MiB");
        print_measurement("peak memory of a hub", measure_peak_mib(&hub_process), "MiB");
    }
}

/// Replaces both discovery pods, and returns the new processes.
fn measure_full_list(scenario: &Scenario, hub: &Pod, hub_process: &[Process]) -> Vec<Process> {
    let hub_seconds = sum_cpu_seconds(hub_process);
    let start_time = Instant::now();
    scenario.run(&format!("delete pods --selector={DISCOVERY_SELECTOR}"));
    // A client is identified only once a discovery pod has listed its whole namespace.
    wait_for_identity(scenario, hub);
    let seconds = start_time.elapsed().as_secs_f64();
    print_measurement("from deleting both discovery pods until a client gets in", seconds, "s");
    let discovery = find_processes(&scenario.wait_for_pods(DISCOVERY_SELECTOR, 2));
    print_measurement("a new discovery pod's CPU for that", sum_cpu_seconds(&discovery[..1]), "s");
    print_measurement("a hub's CPU meanwhile", sum_cpu_seconds(hub_process) - hub_seconds, "s");
    discovery
}

fn measure_connection(hub: &Pod) {
    let time_connection = |_| {
        let start_time = Instant::now();
        connect(hub);
        start_time.elapsed()
    };
    print_measurement(
        "a new connection, until IDENTIFY's OK (median)",
        measure_median_ms(201, time_connection),
        "ms",
    );
}

fn measure_changes(
    api: &ApiClient,
    scenario: &Scenario,
    hub: &Pod,
    components: [(&str, &[Process]); 2],
) {
    let read_seconds = || components.map(|(_, processes)| sum_cpu_seconds(processes));
    let name = format!("changing-{}", fastrand::u32(..));
    api.create_all([build_pod(&name, json!({}))].into_iter());
    let connections = Vec::from_iter((0..CONNECTION_COUNT).map(|_| connect(hub)));
    let idle_start = read_seconds();
    sleep(CHANGE_INTERVAL * CHANGE_COUNT as u32);
    let busy_start = read_seconds();
    for index in 0..CHANGE_COUNT {
        api.patch_statuses([build_status(&name, get_address(60_000 + index))].into_iter());
        sleep(CHANGE_INTERVAL);
    }
    let busy_end = read_seconds();
    for (index, (name, _)) in components.iter().enumerate() {
        let seconds = busy_end[index] - 2.0 * busy_start[index] + idle_start[index];
        let label = format!("CPU of {name} for a pod's change, above idle");
        print_measurement(&label, seconds * 1000.0 / CHANGE_COUNT as f64, "ms");
    }
    drop(connections);

    let time_admission = |_| {
        let mut client = connect(hub);
        api.patch_statuses([build_status(RUNNER_POD, get_address(61_000))].into_iter());
        client.read_until_closed();
        sleep(CHANGE_INTERVAL);
        let start_time = Instant::now();
        api.patch_statuses([build_status(RUNNER_POD, scenario.verifier.address.ip())].into_iter());
        connect(hub);
        start_time.elapsed()
    };
    print_measurement(
        "from a pod's status until its client gets in (median)",
        measure_median_ms(5, time_admission),
        "ms",
    );
}

fn connect(hub: &Pod) -> Client {
    Client::connect(hub.address(4150)).identify(json!({}))
}

fn wait_for_identity(scenario: &Scenario, hub: &Pod) {
    let identity = format!("{}/default may not", scenario.namespace);
    wait_until("the hub identifies the tests' address", || {
        hub.create_http_client().get("/messages").body.contains(&identity)
    });
}

fn format_account_name(pod_index: usize) -> String {
    format!("account-{}", pod_index / PODS_PER_SERVICE_ACCOUNT)
}

fn get_address(pod_index: usize) -> IpAddr {
    Ipv4Addr::from_bits(FIRST_ADDRESS.to_bits() + pod_index as u32).into()
}

fn build_status(name: &str, address: IpAddr) -> Value {
    let status = json!({ "podIP": address, "podIPs": [{ "ip": address }] });
    json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": name }, "status": status })
}
