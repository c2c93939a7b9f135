//! Wrappers around kubectl and helm.

use std::io::{BufRead, BufReader, Write};
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use crate::wait::{WAIT_TIMEOUT, wait_for};

/// Runs kubectl in one namespace. Command lines are split at spaces.
#[derive(Clone)]
pub struct Kubectl {
    pub namespace: String,
}

/// A snapshot of a ready pod.
#[derive(Clone, Debug)]
pub struct Pod {
    pub name: String,
    pub node: String,
    pub ip: IpAddr,
    pub object: Value,
}

impl Pod {
    /// Returns the pod's IP address with `port`.
    pub fn address(&self, port: u16) -> SocketAddr {
        SocketAddr::new(self.ip, port)
    }
}

/// A `kubectl port-forward` process, which is killed on drop.
pub struct PortForward {
    pub address: SocketAddr,
    _process: BackgroundProcess,
}

/// A child process that is killed on drop.
pub struct BackgroundProcess(pub Child);

impl Drop for BackgroundProcess {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

/// Returns a required environment variable. There are no defaults: these tests are destructive, so
/// they must never fall back to the current kubectl context.
pub fn read_env_var(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set; see tests/cluster/README.md"))
}

/// Resolves `path` against the repository root.
pub fn get_repository_path(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

/// Runs `command` with `input` on stdin. Returns its stdout on success, and its stderr on failure.
pub(crate) fn run_command(command: &mut Command, input: &str) -> Result<String, String> {
    let command = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let mut stdin = child.stdin.take().unwrap();
    let output = std::thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(input.as_bytes()));
        child.wait_with_output().unwrap()
    });
    let decode = |bytes| String::from_utf8_lossy(bytes).into_owned();
    if output.status.success() { Ok(decode(&output.stdout)) } else { Err(decode(&output.stderr)) }
}

fn build_command(program: &str, namespace: &str) -> Command {
    let mut command = Command::new(program);
    command.args(["--kubeconfig", &read_env_var("NSQ_TEST_KUBECONFIG"), "--namespace", namespace]);
    command
}

/// Runs helm in the operator's namespace.
#[track_caller]
pub fn run_helm(args: &[&str], input: &str) -> String {
    run_command(build_command("helm", &Kubectl::for_operator().namespace).args(args), input)
        .unwrap()
}

impl Kubectl {
    /// Creates a wrapper for the operator's namespace.
    pub fn for_operator() -> Self {
        Self { namespace: "kube-nsq".to_owned() }
    }

    /// Starts kubectl in the background, with its stdout piped.
    pub fn spawn(&self, line: &str) -> BackgroundProcess {
        let mut command = build_command("kubectl", &self.namespace);
        BackgroundProcess(command.args(line.split(' ')).stdout(Stdio::piped()).spawn().unwrap())
    }

    /// Forwards a free loopback port to `port` of `pod`.
    pub fn port_forward(&self, pod: &Pod, port: u16) -> PortForward {
        let mut process =
            self.spawn(&format!("port-forward --address=127.0.0.1 {} :{port}", pod.name));
        let mut line = String::new();
        BufReader::new(process.0.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        let address = line.split(' ').find_map(|word| word.parse().ok());
        PortForward {
            address: address.expect("kubectl port-forward printed no address"),
            _process: process,
        }
    }

    /// Runs kubectl with `input` on stdin. Returns its stdout on success, and its stderr on
    /// failure.
    pub fn try_run(&self, line: &str, input: &str) -> Result<String, String> {
        run_command(build_command("kubectl", &self.namespace).args(line.split(' ')), input)
    }

    /// Runs kubectl and returns its stdout. Panics on failure.
    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        self.run_with_input(line, "")
    }

    /// Like [`Self::run`], with `input` on stdin.
    #[track_caller]
    pub fn run_with_input(&self, line: &str, input: &str) -> String {
        match self.try_run(line, input) {
            Ok(output) => output,
            Err(error) => panic!("kubectl {line}: {error}"),
        }
    }

    /// Runs `kubectl apply` on `manifests`.
    #[track_caller]
    pub fn apply(&self, manifests: &str) {
        self.run_with_input("apply -f -", manifests);
    }

    /// Applies `yaml` to `object` as a merge patch.
    #[track_caller]
    pub fn patch(&self, object: &str, yaml: &str) {
        self.run_with_input(&format!("patch {object} --type=merge --patch-file=/dev/stdin"), yaml);
    }

    /// Returns the output of `kubectl get` as JSON.
    #[track_caller]
    pub fn get(&self, query: &str) -> Value {
        serde_json::from_str(&self.run(&format!("get {query} -o json"))).unwrap()
    }

    /// Returns the items that `kubectl get` lists.
    #[track_caller]
    pub fn list(&self, query: &str) -> Vec<Value> {
        serde_json::from_value(self.get(query)["items"].take()).unwrap()
    }

    /// Returns whether any of `objects` exists.
    pub fn exists(&self, objects: &str) -> bool {
        !self.run(&format!("get {objects} --ignore-not-found -o name")).is_empty()
    }

    /// Runs `kubectl wait`, with `condition` as the value of `--for`.
    #[track_caller]
    pub fn wait(&self, objects: &str, condition: &str) {
        self.run(&format!(
            "wait {objects} --for={condition} --timeout={}s",
            WAIT_TIMEOUT.as_secs()
        ));
    }

    /// Waits until the rollout of `workload` is complete.
    #[track_caller]
    pub fn wait_for_rollout(&self, workload: &str) {
        self.run(&format!("rollout status {workload} --timeout={}s", WAIT_TIMEOUT.as_secs()));
    }

    /// Waits until the field of `object` at the JSON `pointer` equals `expected`.
    #[track_caller]
    pub fn wait_for_field(&self, object: &str, pointer: &str, expected: impl Into<Value>) {
        let expected = expected.into();
        wait_for(|| {
            let actual: Value =
                serde_json::from_str(&self.try_run(&format!("get {object} -o json"), "")?).unwrap();
            let actual = actual.pointer(pointer);
            (actual == Some(&expected))
                .then_some(())
                .ok_or(format!("{object} has {actual:?} at {pointer}"))
        });
    }

    /// Waits until a condition of the current generation has `reason`, and returns its message.
    #[track_caller]
    pub fn wait_for_reason(&self, object: &str, condition_type: &str, reason: &str) -> String {
        wait_for(|| {
            let actual = self.get(object);
            let conditions = &actual["status"]["conditions"];
            let matching = conditions.as_array().into_iter().flatten().find(|condition| {
                condition["type"] == condition_type
                    && condition["reason"] == reason
                    && condition["observedGeneration"] == actual["metadata"]["generation"]
            });
            matching
                .map(|condition| condition["message"].to_string())
                .ok_or(format!("{object} has {conditions}"))
        })
    }

    /// Waits until exactly `count` pods match `selector` and are ready. Returns them sorted by
    /// name.
    #[track_caller]
    pub fn wait_for_pods(&self, selector: &str, count: usize) -> Vec<Pod> {
        wait_for(|| {
            let pods = self.list(&format!("pods -l {selector}"));
            let ready: Vec<_> = pods.iter().filter_map(parse_ready_pod).collect();
            let state = format!("{} of {} pods with {selector} are ready", ready.len(), pods.len());
            (pods.len() == count && ready.len() == count).then_some(ready).ok_or(state)
        })
    }

    /// Runs a shell script in `pod` and returns its stdout.
    #[track_caller]
    pub fn exec_script(&self, pod: &str, script: &str) -> String {
        self.run_with_input(&format!("exec -i {pod} -- sh -e"), script)
    }

    /// Returns the decoded value of `key` in the Secret `name`.
    #[track_caller]
    pub fn read_secret(&self, name: &str, key: &str) -> String {
        let encoded = self.get(&format!("secret/{name}"))["data"][key].take();
        String::from_utf8(BASE64_STANDARD.decode(encoded.as_str().unwrap()).unwrap()).unwrap()
    }

    /// Returns the cluster IP of the Service `name` with `port`.
    pub fn get_service_address(&self, name: &str, port: u16) -> SocketAddr {
        let service = self.get(&format!("service/{name}"));
        SocketAddr::new(service["spec"]["clusterIP"].as_str().unwrap().parse().unwrap(), port)
    }
}

fn parse_ready_pod(object: &Value) -> Option<Pod> {
    let conditions = object["status"]["conditions"].as_array()?;
    conditions
        .iter()
        .find(|condition| condition["type"] == "Ready" && condition["status"] == "True")?;
    object["metadata"]["deletionTimestamp"].as_null()?;
    Some(Pod {
        name: object["metadata"]["name"].as_str()?.to_owned(),
        node: object["spec"]["nodeName"].as_str()?.to_owned(),
        ip: object["status"]["podIP"].as_str()?.parse().ok()?,
        object: object.clone(),
    })
}
