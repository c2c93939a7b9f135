//! Fault injection for nodes, volumes, processes and the API server.

use std::net::TcpStream;
use std::process::Command;
use std::time::Duration;

use serde_json::json;

use crate::kubectl::{read_env_var, run_command};
use crate::{Kubectl, OPERATOR_SELECTOR, Pod, Scenario, get_busybox_image, wait_until};

/// Runs a cleanup function on drop, so that a failed scenario does not break the next one.
pub struct CleanupGuard<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for CleanupGuard<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}

#[track_caller]
fn run_cluster_script(args: &[&str]) {
    run_command(Command::new(read_env_var("NSQ_TEST_CLUSTER_SCRIPT")).args(args), "").unwrap();
}

/// Runs `node ACTION NAME` of the test cluster's script.
#[track_caller]
pub fn run_node_action(action: &str, name: &str) {
    run_cluster_script(&["node", action, name]);
}

/// Applies `fault` to node `name`. The guard applies `repair` and waits for the operator's pods.
pub fn inject_node_fault(
    fault: &str,
    repair: &'static str,
    name: &str,
) -> CleanupGuard<impl FnMut() + use<>> {
    run_node_action(fault, name);
    let name = name.to_owned();
    CleanupGuard(move || {
        run_node_action(repair, &name);
        wait_for_nodes_and_operator();
    })
}

/// Kills the API server. The guard starts it again and waits for the operator's pods.
pub fn stop_api_server() -> CleanupGuard<impl FnMut()> {
    run_cluster_script(&["api", "stop"]);
    CleanupGuard(|| {
        run_cluster_script(&["api", "start"]);
        wait_for_nodes_and_operator();
    })
}

fn wait_for_nodes_and_operator() {
    let operator = Kubectl::for_operator();
    // A node that is still Ready can become NotReady until its kubelet has renewed its lease.
    let leases = Kubectl { namespace: "kube-node-lease".to_owned() };
    let old_leases = leases.list("leases");
    wait_until("every node has renewed its lease", || {
        leases.list("leases").iter().all(|lease| !old_leases.contains(lease))
    });
    operator.wait_for_schedulable_nodes();
    // A pod's status may predate the fault, so each replica is probed directly.
    let is_listening =
        |pod: &Pod| TcpStream::connect_timeout(&pod.address(9443), Duration::from_secs(1)).is_ok();
    wait_until("both operator pods accept connections", || {
        operator.wait_for_pods(OPERATOR_SELECTOR, 2).iter().all(is_listening)
    });
}

impl Kubectl {
    /// Waits until every node is Ready, and the taints that it had while it was not are removed.
    pub(crate) fn wait_for_schedulable_nodes(&self) {
        self.wait("nodes --all", "condition=Ready");
        wait_until("no node has the taint of a failure", || {
            let taints = self.run("get nodes -o jsonpath={.items[*].spec.taints[*].key}");
            !taints.contains("/not-ready") && !taints.contains("/unreachable")
        });
    }
}

impl Scenario {
    /// Deletes a hub's pod and volume claim, so that its successor starts with an empty volume.
    #[track_caller]
    pub fn delete_hub_and_volume(&self, hub: &Pod) {
        self.run(&format!("delete pvc/nsq-data-{0} pod/{0} --force --timeout=150s", hub.name));
    }

    /// Sends `signal` to the pod's first container, which in a producer pod is the sidecar. A
    /// container's PID 1 ignores SIGKILL from inside it, so a `hostPID` pod sends the signal.
    #[track_caller]
    pub fn send_signal(&self, pod: &Pod, signal: &str) {
        let script =
            r#"pid=$(grep -ls "$0" /proc/[0-9]*/cgroup | cut -d/ -f3) && kill -s "$1" "$pid""#;
        let name = format!("signal-{}", fastrand::u32(..));
        let spec = json!({
            "nodeName": pod.node,
            "hostPID": true,
            "restartPolicy": "Never",
            "containers": [{
                "name": "signal",
                "image": get_busybox_image(),
                "command": ["sh", "-c", script, pod.container_id(), signal],
            }],
        });
        self.create("v1", "Pod", json!(name), spec);
        self.wait(&format!("pod/{name}"), "jsonpath={.status.phase}=Succeeded");
    }

    /// Kills the pod's broker, and waits until the kubelet has started it again.
    #[track_caller]
    pub fn kill_broker(&self, pod: &Pod) {
        let is_sidecar = pod.object["spec"]["initContainers"].is_array();
        let statuses = if is_sidecar { "initContainerStatuses" } else { "containerStatuses" };
        // Not `lastState`, which the kubelet clears if it removes the dead container early.
        let (object, field) =
            (format!("pod/{}", pod.name), format!("/status/{statuses}/0/restartCount"));
        let restart_count = self.get(&object).pointer(&field).unwrap().as_u64().unwrap();
        self.send_signal(pod, "KILL");
        self.wait_for_field(&object, &field, restart_count + 1);
    }
}
