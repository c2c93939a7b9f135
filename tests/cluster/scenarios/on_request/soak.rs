//! Constant traffic under random faults. The settings are the defaults, and a node or volume is
//! destroyed only while all replicas are in sync, so no message may be lost.
//!
//! A restart would hide a leak. After the first third of the run, one process of each kind is
//! therefore exempt from all faults except partitions, and its resource usage in the last third is
//! compared with the second.

use std::env;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use fastrand::Rng;
use nsq_cluster_tests::{
    CleanupGuard, Consumer, DISCOVERY_SELECTOR, HUB_SELECTOR, Kubectl, OPERATOR_SELECTOR, Pod,
    Process, Scenario, inject_node_fault, run_node_action, wait_until,
};
use serde_json::json;

use crate::load::CHANNELS;

/// A sidecar writes 5 MB per minute, so leaked segments are detected quickly.
const PRODUCER_FLAGS: &str = "--interval 50ms --padding 4000";
/// Longer than a failover, and than discovery's link timeout.
const NODE_OUTAGE_DURATION: Duration = Duration::from_secs(10);
const SAMPLE_INTERVAL: Duration = Duration::from_secs(2);

/// The pods of one workload.
struct PodGroup {
    kubectl: Kubectl,
    selector: &'static str,
    replicas: usize,
    workload: &'static str,
}

struct Soak<'a> {
    scenario: &'a Scenario,
    groups: Vec<PodGroup>,
    exempt_pods: Vec<Pod>,
    rng: Rng,
    start: Instant,
    fault_count: usize,
}

#[test]
#[ignore = "needs a cluster"]
fn no_messages_are_lost_and_no_resources_leak() {
    let seed = env::var("NSQ_TEST_SEED").map_or(fastrand::u64(..), |text| text.parse().unwrap());
    let duration = env::var("NSQ_TEST_DURATION").unwrap_or("30m".to_owned());
    let phase_duration = humantime::parse_duration(&duration).unwrap() / 3;
    println!("NSQ_TEST_SEED={seed} NSQ_TEST_DURATION={duration}");

    let scenario = Scenario::exclusive().start("{hubs: {replicas: 3}}", CHANNELS);
    scenario.apply_resource("Topic", "payments", "{cluster: main}");
    scenario.apply_resource("Channel", "books", "{topic: payments}");
    scenario.wait_until_ready();
    scenario.deploy_producers(3, PRODUCER_FLAGS);
    scenario.deploy(
        1,
        scenario.build_producer_template("payer", &format!("--topic payments {PRODUCER_FLAGS}")),
    );
    scenario.deploy(1, scenario.build_producer_template("steady", PRODUCER_FLAGS));
    let billing = scenario.start_consumer("billing", "");
    let books = scenario.start_consumer("books", "--topic payments");
    let hub_flags = format!("--nsqd main.{}:4150 --max-in-flight 200", scenario.namespace);
    let audit = Consumer::start(&format!("--channel audit {hub_flags}"));

    let mut soak = Soak::new(&scenario, seed);
    soak.inject_faults_for(phase_duration);
    soak.exempt_one_pod_per_kind();
    let exempt_processes: Vec<_> = soak.exempt_pods.iter().map(Pod::find_process).collect();
    let [early, late] = [(); 2].map(|()| {
        thread::scope(|scope| {
            let medians = scope.spawn(|| sample_median_usage(&exempt_processes, phase_duration));
            soak.inject_faults_for(phase_duration);
            medians.join()
        })
    });

    // A pod that exited just after a partition may never close its connection to the verifier.
    scenario.run("scale deployments producer payer steady --replicas=0");
    scenario.wait_for_pods("kube-nsq.dev/cluster", 0);
    let (payments, orders): (Vec<_>, Vec<_>) = scenario
        .verifier
        .list_acknowledged()
        .into_iter()
        .partition(|body| body.producer.starts_with("payer"));
    println!(
        "{} faults; {} publishes failed",
        soak.fault_count,
        scenario.verifier.list_failures().len()
    );
    for (name, consumer, expected) in
        [("billing", billing, &orders), ("audit", audit, &orders), ("books", books, &payments)]
    {
        let delivered = consumer.wait_for_messages(expected).len();
        println!(
            "{name} received all {} acknowledged messages in {delivered} deliveries",
            expected.len()
        );
    }
    let [early, late] = [early, late].map(|medians| medians.expect("an exempt process exited"));
    assert_no_growth(&exempt_processes, &early, &late);
}

impl<'a> Soak<'a> {
    fn new(scenario: &'a Scenario, seed: u64) -> Self {
        let (kubectl, operator) = (&**scenario, &Kubectl::for_operator());
        let groups = [
            (kubectl, "app=producer", 3, "deployment/producer"),
            (kubectl, "app=payer", 1, "deployment/payer"),
            (kubectl, HUB_SELECTOR, 3, "statefulset/main-hub"),
            (kubectl, DISCOVERY_SELECTOR, 2, "deployment/main-discovery"),
            (operator, OPERATOR_SELECTOR, 2, "deployment/kube-nsq"),
        ];
        let build_group = |(kubectl, selector, replicas, workload): (&Kubectl, _, _, _)| PodGroup {
            kubectl: kubectl.clone(),
            selector,
            replicas,
            workload,
        };
        Self {
            scenario,
            groups: groups.map(build_group).into(),
            exempt_pods: scenario.wait_for_pods("app=steady", 1),
            rng: Rng::with_seed(seed),
            start: Instant::now(),
            fault_count: 0,
        }
    }

    fn exempt_one_pod_per_kind(&mut self) {
        let leader = Kubectl::for_operator().get("lease/kube-nsq")["spec"]["holderIdentity"].take();
        // The leading operator is chosen first. The others share nodes with exempt pods where they
        // can, which leaves a node that may be destroyed.
        for group in self.groups.iter().rev().filter(|group| !group.selector.starts_with("app=")) {
            let get_rank = |pod: &Pod| (leader != pod.name, !self.has_exempt_pod(&pod.node));
            let pod = group.wait_for_pods().into_iter().min_by_key(get_rank);
            self.exempt_pods.extend(pod);
        }
        // Consecutive partitions can keep a node NotReady long enough to evict its pods.
        let tolerations = ["not-ready", "unreachable"].map(|state| {
            let key = format!("node.kubernetes.io/{state}");
            json!({ "key": key, "operator": "Exists", "effect": "NoExecute" })
        });
        let patch = json!({ "spec": { "tolerations": tolerations } }).to_string();
        for pod in &self.exempt_pods {
            let namespace = pod.object["metadata"]["namespace"].as_str().unwrap().to_owned();
            Kubectl { namespace }.patch(&format!("pod/{}", pod.name), &patch);
        }
    }

    fn has_exempt_pod(&self, node: &str) -> bool {
        self.exempt_pods.iter().any(|pod| pod.node == node)
    }

    /// Whether `node` has no exempt pod, and at most one replica of each shard.
    fn can_destroy(&self, node: &str) -> bool {
        let hubs = self.scenario.wait_for_pods(HUB_SELECTOR, 3);
        !self.has_exempt_pod(node) && hubs.iter().filter(|hub| hub.node == node).count() <= 1
    }

    /// Destroys `node` with its volumes, starts it again, and waits for its pods' new containers.
    fn destroy_node(&self, node: &str) {
        let list_container_ids = || -> Vec<_> {
            let pods = self.groups.iter().flat_map(PodGroup::wait_for_pods);
            (pods.filter(|pod| pod.node == node))
                .map(|pod| pod.container_status()["containerID"].clone())
                .collect()
        };
        let old_ids = list_container_ids();
        let destroyed = inject_node_fault("destroy", "start", node);
        sleep(NODE_OUTAGE_DURATION);
        drop(destroyed);
        wait_until("the node's containers have restarted", || {
            list_container_ids().iter().all(|id| !old_ids.contains(id))
        });
    }

    fn inject_faults_for(&mut self, duration: Duration) {
        let start = Instant::now();
        while start.elapsed() < duration {
            self.inject_fault();
            self.fault_count += 1;
            sleep(Duration::from_millis(self.rng.u64(..5000)));
        }
    }

    /// Injects one fault and waits until the affected pods are running again.
    fn inject_fault(&mut self) {
        let group = &self.groups[self.rng.usize(..self.groups.len())];
        let (fault_kind, choice) = (self.rng.u8(..14), self.rng.usize(..60));
        let mut pods = group.wait_for_pods();
        pods.retain(|pod| self.exempt_pods.iter().all(|exempt| exempt.name != pod.name));
        let pod = &pods[choice % pods.len()];
        let log_fault = |fault: &str| println!("{:5} s  {fault}", self.start.elapsed().as_secs());
        match fault_kind {
            // Each further restart would double the kubelet's restart backoff.
            0..3 if pod.container_status()["restartCount"].as_u64() < Some(2) => {
                log_fault(&format!("kill the process of {}", pod.name));
                self.scenario.send_signal(pod, "KILL");
                wait_until("the container has restarted", || {
                    group
                        .wait_for_pods()
                        .iter()
                        .all(|current| current.container_status() != pod.container_status())
                });
            }
            3..5 if pods.len() == group.replicas => {
                log_fault(&format!("restart {}", group.workload));
                group.kubectl.run(&format!("rollout restart {}", group.workload));
                group.kubectl.wait_for_rollout(group.workload);
            }
            5..7 => {
                // The longest partition makes the node NotReady.
                let seconds = 3 + choice as u64 % 20;
                log_fault(&format!("partition {} for {seconds} s", pod.node));
                run_node_action("cut", &pod.node);
                let _cleanup = CleanupGuard(|| run_node_action("heal", &pod.node));
                sleep(Duration::from_secs(seconds));
            }
            7..9 if self.can_destroy(&pod.node) => {
                self.scenario.wait_until_in_sync();
                log_fault(&format!("destroy {} and its volumes", pod.node));
                self.destroy_node(&pod.node);
                self.scenario.wait_until_in_sync();
            }
            9..13 if group.selector == HUB_SELECTOR => {
                self.scenario.wait_until_in_sync();
                log_fault(&format!("freeze {}, and delete it and its volume", pod.name));
                self.scenario.send_signal(pod, "STOP");
                self.scenario.delete_hub_and_volume(pod);
                group.wait_for_pods();
                self.scenario.wait_until_in_sync();
            }
            _ => {
                let grace_seconds = if choice < 30 { 1 } else { 30 };
                log_fault(&format!("delete {} with a grace period of {grace_seconds} s", pod.name));
                group
                    .kubectl
                    .run(&format!("delete pod {} --grace-period={grace_seconds}", pod.name));
            }
        }
        for pod in group.wait_for_pods() {
            let reason = &pod.container_status()["lastState"]["terminated"]["reason"];
            assert_ne!(*reason, json!("OOMKilled"), "{}", pod.name);
        }
    }
}

impl PodGroup {
    fn wait_for_pods(&self) -> Vec<Pod> {
        self.kubectl.wait_for_pods(self.selector, self.replicas)
    }
}

/// Memory in KiB, open file descriptors, and disk usage in KiB.
type Usage = [u64; 3];

fn sample_median_usage(processes: &[Process], duration: Duration) -> Vec<Usage> {
    let (start, mut samples) = (Instant::now(), vec![Vec::<Usage>::new(); processes.len()]);
    while start.elapsed() < duration {
        for (process, samples) in processes.iter().zip(&mut samples) {
            let descriptors = process.count_descriptors();
            samples.push([
                process.measure_usage().resident_bytes >> 10,
                descriptors,
                process.measure_disk_bytes() >> 10,
            ]);
        }
        sleep(SAMPLE_INTERVAL);
    }
    let compute_medians = |mut samples: Vec<Usage>| {
        [0, 1, 2].map(|column| {
            samples.sort_by_key(|sample| sample[column]);
            samples[samples.len() / 2][column]
        })
    };
    samples.into_iter().map(compute_medians).collect()
}

fn assert_no_growth(processes: &[Process], early: &[Usage], late: &[Usage]) {
    let mut violations = Vec::new();
    for ((process, early), late) in processes.iter().zip(early).zip(late) {
        // The leading operator holds one watch per resource kind. Disk space is freed in whole
        // segments.
        let descriptors = if process.pod.starts_with("kube-nsq") { 20 } else { 5 };
        let tolerance =
            [("KiB of memory", 4096), ("descriptors", descriptors), ("KiB of disk", 16384)];
        for (column, (unit, tolerance)) in tolerance.into_iter().enumerate() {
            let line = format!("{}: {} to {} {unit}", process.pod, early[column], late[column]);
            println!("{line}");
            violations.extend((late[column] > early[column] + tolerance).then_some(line));
        }
    }
    assert_eq!(violations, [""; 0]);
}
