//! Builds the container specs of hubs, sidecars and discovery.

use std::time::Duration;

use nsq_api::names::{BROKER_CONTAINER, BROKER_PORTS, ClusterId, HTTP_PORT, LINK_PORT, Port};
use nsq_api::{NsqCluster, Resources};
use nsq_net::Role;
use nsq_settings::Period;
use serde_json::{Value, json};

use crate::client_security;
use crate::installation::Installation;
use crate::mount::{CREDENTIALS_MOUNT, DATA_MOUNT, Mount};

/// The user and group ID of the image.
pub const USER_ID: u32 = 65532;

/// The settings that differ between containers.
pub struct ContainerSpec<'a> {
    pub name: &'a str,
    pub program: &'a str,
    pub args: Vec<String>,
    pub ports: &'a [Port],
    pub mounts: &'a [Mount],
    pub resources: Resources,
    /// The port whose `/info` the startup and liveness probes request.
    pub probe_port: Port,
}

impl Installation {
    /// Returns the pod security context that makes the data volume writable.
    pub fn build_pod_security_context(&self) -> Value {
        let mut context = json!({ "fsGroupChangePolicy": "OnRootMismatch" });
        if !self.platform_assigns_user() {
            context["fsGroup"] = json!(USER_ID);
        }
        context
    }

    fn build_security_context(&self) -> Value {
        let mut context = json!({
            "runAsNonRoot": true,
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            "capabilities": { "drop": ["ALL"] },
            "seccompProfile": { "type": "RuntimeDefault" },
        });
        if !self.platform_assigns_user() {
            (context["runAsUser"], context["runAsGroup"]) = (json!(USER_ID), json!(USER_ID));
        }
        context
    }

    /// Returns a container that meets the `restricted` Pod Security level in any pod.
    pub fn build_container(&self, spec: ContainerSpec) -> Value {
        let ContainerSpec { name, program, args, ports, mounts, resources, probe_port } = spec;
        let mounts = mounts.iter().map(|Mount { volume, path }| {
            json!({ "name": volume, "mountPath": path, "readOnly": *volume != DATA_MOUNT.volume })
        });
        json!({
            "name": name,
            "image": self.image(),
            "imagePullPolicy": self.image_pull_policy(),
            "command": [format!("/usr/local/bin/{program}")],
            "args": args,
            "env": [
                build_field_env("POD_NAME", "metadata.name"),
                build_field_env("POD_IP", "status.podIP"),
            ],
            "ports": build_container_ports(ports),
            "volumeMounts": mounts.collect::<Value>(),
            "resources": resources,
            // `/ping` is not used, because it fails on a full disk, which a restart does not fix.
            "startupProbe": build_probe(probe_port, "/info", 1, 300),
            "livenessProbe": build_probe(probe_port, "/info", 10, 6),
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "securityContext": self.build_security_context(),
        })
    }

    /// Returns a broker container for `cluster`, with `args` after the flags that all brokers
    /// share.
    pub fn build_broker_container(
        &self,
        cluster: &NsqCluster,
        role: Role,
        args: Vec<String>,
        mounts: &[Mount],
        resources: Resources,
    ) -> Value {
        let (id, spec) = (ClusterId::from_cluster(cluster), &cluster.spec);
        let common_args = [
            format!("--role={}", if role == Role::Hub { "hub" } else { "sidecar" }),
            "--name=$(POD_NAME)".to_owned(),
            "--broadcast-address=$(POD_IP)".to_owned(),
            format!("--data-path={}", DATA_MOUNT.path),
            format!(
                "--hubs={}.{}.{}:{}",
                id.hubs_service_name(),
                id.namespace,
                self.service_domain(),
                LINK_PORT.number
            ),
            format!("--link-credentials={}", CREDENTIALS_MOUNT.path),
            format!("--max-msg-size={}", spec.max_message_size.to_bytes()),
            format!("--max-body-size={}", spec.max_body_size.to_bytes()),
            format!("--max-topics-and-channels={}", spec.max_topics_and_channels),
            format_duration_flag("max-defer-timeout", &spec.max_delay),
            format_duration_flag("max-req-timeout", &spec.max_requeue_delay),
            format_duration_flag("msg-timeout", &spec.message_timeout),
            format_duration_flag("max-msg-timeout", &spec.max_message_timeout),
            format!("--max-rdy-count={}", spec.max_ready_count),
            format!("--log-level={}", spec.log_level.as_str()),
        ];
        self.build_container(ContainerSpec {
            name: BROKER_CONTAINER,
            program: "nsqd",
            args: common_args
                .into_iter()
                .chain(client_security::build_security_flags(cluster, role))
                .chain(args)
                .collect(),
            ports: &BROKER_PORTS,
            mounts,
            resources,
            probe_port: HTTP_PORT,
        })
    }
}

/// Uses seconds, since nsqd's flags have Go's syntax, which has no days.
fn format_duration_flag(name: &str, period: &Period) -> String {
    format!("--{name}={}s", Duration::from_nanos(period.nanos()).as_secs_f64())
}

/// Returns an environment variable with the value of the pod's field at `path`.
pub fn build_field_env(name: &str, path: &str) -> Value {
    json!({ "name": name, "valueFrom": { "fieldRef": { "fieldPath": path } } })
}

/// Returns the `ports` field of a container.
pub fn build_container_ports(ports: &[Port]) -> Value {
    let build_port =
        |port: &Port| json!({ "name": port.name, "containerPort": port.number, "protocol": "TCP" });
    ports.iter().map(build_port).collect()
}

/// Returns an HTTP GET probe.
pub fn build_probe(port: Port, path: &str, period_seconds: u32, failure_threshold: u32) -> Value {
    json!({
        "httpGet": { "path": path, "port": port.number },
        "periodSeconds": period_seconds,
        "timeoutSeconds": 5,
        "failureThreshold": failure_threshold,
    })
}
