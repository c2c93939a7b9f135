//! One member declares 100,000 Topics and Channels, while another publishes and declares its own. It
//! prints times and memory, and asserts no timing.

use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use nsq_broker_tests::HttpClient;
use nsq_cluster_tests::release::{get_chart_path, get_current_values, install};
use nsq_cluster_tests::{
    ApiClient, CleanupGuard, DISCOVERY_SELECTOR, HUB_SELECTOR, Kubectl, OPERATOR_SELECTOR, Pod,
    Scenario, run_helm,
};
use serde_json::json;

use super::measurement::{
    CHANNELS_PER_TOPIC, build_topic_and_channels, find_processes, measure_peak_mib,
    print_measurement, sum_cpu_seconds,
};

/// The memory limits that docs/limits.md gives for 100,000 declarations, of one namespace.
const CLUSTER_MEMORY: &str = "hubs: {resources: {limits: {memory: 3Gi}}}, \
    discovery: {resources: {limits: {memory: 1Gi}}}, sidecar: {resources: {limits: {memory: 512Mi}}}";
const OPERATOR_MEMORY: &str = "--set=resources.limits.memory=2Gi";

/// Each of the other member's Topics makes a revision, which would otherwise dominate the load.
const PROBE_INTERVAL: Duration = Duration::from_secs(10);
/// The scenario fails if no further declaration takes effect for this long.
const PROGRESS_TIMEOUT: Duration = Duration::from_mins(10);

#[test]
#[ignore = "needs a cluster"]
fn one_member_with_many_declarations_stalls_no_other() {
    let declaration_count: usize = std::env::var("NSQ_TEST_DECLARATIONS")
        .map_or(100_000, |count| count.parse().expect("NSQ_TEST_DECLARATIONS must be a number"));
    let topic_count = declaration_count / (1 + CHANNELS_PER_TOPIC);
    println!("{topic_count} Topics and {} Channels", topic_count * CHANNELS_PER_TOPIC);
    let (scenario, values) = (Scenario::exclusive(), get_current_values());
    let (large, small) = (scenario.add_namespace(), scenario.add_namespace());
    let _restore = CleanupGuard(|| install(&get_chart_path(), &values));
    let chart = get_chart_path();
    run_helm(&["upgrade", "kube-nsq", &chart, "--reuse-values", OPERATOR_MEMORY, "--wait"], "");
    let members = format!("members: {{namespaces: [{}, {}]}}", large.namespace, small.namespace);
    scenario.start_cluster(&format!("{{{members}, {CLUSTER_MEMORY}}}"), &[]);
    declare_topic(&scenario, &small, "clicks");
    let mut template =
        scenario.build_producer_template("producer", "--topic clicks --interval 100ms");
    template["metadata"]["labels"]["kube-nsq.dev/cluster-namespace"] = json!(scenario.namespace);
    small.deploy(1, template);
    scenario.verifier.wait_for_more_acks(1, 1);

    let hubs = scenario.wait_for_pods(HUB_SELECTOR, 2);
    let components = [
        ("the operator", Kubectl::for_operator().wait_for_pods(OPERATOR_SELECTOR, 2)),
        ("discovery", scenario.wait_for_pods(DISCOVERY_SELECTOR, 2)),
        ("the hubs", hubs.clone()),
        ("the sidecar", small.wait_for_pods("app=producer", 1)),
    ]
    .map(|(name, pods)| (name, find_processes(&pods)));

    let (start_time, mut ready_seconds) = (Instant::now(), Vec::new());
    let cluster_namespace = scenario.namespace.as_str();
    scope(|scope| {
        let load = scope.spawn(|| {
            let objects = (0..topic_count).flat_map(build_topic_and_channels).map(|mut object| {
                if object["kind"] == "Topic" {
                    object["spec"]["clusterNamespace"] = json!(cluster_namespace);
                }
                object
            });
            ApiClient::connect(&large.namespace).create_all(objects);
            print_measurement("until all are created", start_time.elapsed().as_secs_f64(), "s");
            hubs.iter().for_each(|hub| wait_for_channels(hub, topic_count * CHANNELS_PER_TOPIC));
            print_measurement("until both hubs have all", start_time.elapsed().as_secs_f64(), "s");
        });
        while ready_seconds.is_empty() || !load.is_finished() {
            sleep(PROBE_INTERVAL);
            let name = format!("during-{}", ready_seconds.len());
            ready_seconds.push(declare_topic(&scenario, &small, &name));
        }
    });
    ready_seconds.sort_by(f64::total_cmp);
    let label = "the other member's new Topic, until Ready";
    print_measurement(&format!("{label} (median)"), ready_seconds[ready_seconds.len() / 2], "s");
    print_measurement(&format!("{label} (maximum)"), ready_seconds[ready_seconds.len() - 1], "s");
    print_measurement(
        &format!("{label}, afterwards"),
        declare_topic(&scenario, &small, "last"),
        "s",
    );

    scenario.verifier.wait_for_more_acks(1, 1);
    let publishes = scenario.verifier.list_acknowledged();
    let pauses = publishes.array_windows().map(|[first, second]| {
        second.publish_time.duration_since(first.publish_time).unwrap_or_default().as_secs_f64()
    });
    print_measurement(
        "its longest time between publishes, 0.1 s apart",
        pauses.fold(0.0, f64::max),
        "s",
    );
    for (name, processes) in &components {
        print_measurement(&format!("CPU time of {name}"), sum_cpu_seconds(processes), "s");
        print_measurement(
            &format!("peak memory of {name}, per pod"),
            measure_peak_mib(processes),
            "MiB",
        );
    }
    assert_eq!(scenario.verifier.list_failures(), [""; 0]);
}

/// Creates a Topic in the namespace of `member`, and returns the seconds until it is Ready.
fn declare_topic(scenario: &Scenario, member: &Kubectl, name: &str) -> f64 {
    let spec = format!("{{cluster: main, clusterNamespace: {}}}", scenario.namespace);
    member.apply(&Scenario::build_manifest("Topic", name, &spec));
    let start_time = Instant::now();
    member.wait(&format!("topic/{name}"), "condition=Ready");
    start_time.elapsed().as_secs_f64()
}

/// Waits until `hub` has `expected_count` channels.
fn wait_for_channels(hub: &Pod, expected_count: usize) {
    let (mut last_count, mut progress_time) = (0, Instant::now());
    let http = HttpClient::new(hub.address(4151));
    loop {
        let stats = http.get("/stats?format=json&include_clients=false").assert_ok().body;
        let count = stats.matches(r#""channel_name""#).count();
        if count == expected_count {
            return;
        }
        if std::mem::replace(&mut last_count, count) != count {
            progress_time = Instant::now();
        }
        assert!(
            progress_time.elapsed() < PROGRESS_TIMEOUT,
            "{} has only {count} channels",
            hub.name
        );
        // The request's cost grows with the count.
        sleep(Duration::from_secs(1) + Duration::from_micros(100) * count as u32);
    }
}
