//! Builds the hubs' StatefulSet and discovery's Deployment.

use k8s_openapi::api::apps::v1::Deployment;
use nsq_api::names::{
    Component, DISCOVERY_CONTAINER, GATEWAY_PORT, HTTP_PORT, HTTPS_PORT, LINK_PORT, LOOKUP_PORT,
    TCP_PORT,
};
use nsq_api::{PodSettings, Resources};
use nsq_net::Role;
use serde_json::{Value, json};

use super::ManifestBuilder;
use crate::container::{ContainerSpec, build_container_ports, build_field_env, build_probe};
use crate::controller::objects::ObjectKey;
use crate::controller::pod_template::merge_pod_template;
use crate::decisions::upgrade::REPLICATING_LABEL;
use crate::mount::{ADMIN_MOUNT, CREDENTIALS_MOUNT, DATA_MOUNT, format_admin_token_flag};

/// How long a deleted discovery pod keeps serving, while nodes remove it from their routing.
const PRE_STOP_SECONDS: u32 = 3;
const HOSTNAME_LABEL: &str = "kubernetes.io/hostname";
const ZONE_LABEL: &str = "topology.kubernetes.io/zone";

impl ManifestBuilder<'_> {
    /// Returns the hubs' StatefulSet, with `replicas` instead of the spec's count.
    pub fn build_hub_stateful_set(&self, replicas: u32) -> Value {
        let (id, spec) = (self.id, &self.cluster.spec);
        let hubs = &spec.hubs;
        let disk_bytes = hubs
            .disk_limit
            .as_ref()
            .map_or(hubs.storage.size.to_bytes() / 10 * 9, |limit| limit.to_bytes());
        let mut args = vec![
            format!("--max-disk-bytes={disk_bytes}"),
            "--pod-uid=$(POD_UID)".to_owned(),
            format_admin_token_flag(),
        ];
        args.extend(hubs.threads.map(|count| format!("--threads={count}")));
        let resources = hubs.pod.resources.with_defaults(&Resources::create_hub_defaults());
        let mounts = [DATA_MOUNT, CREDENTIALS_MOUNT, ADMIN_MOUNT];
        let mut container = self.installation.build_broker_container(
            self.cluster,
            Role::Hub,
            args,
            &mounts,
            resources,
        );
        let env = container["env"].as_array_mut().expect("every container has variables");
        env.push(build_field_env("POD_UID", "metadata.uid"));
        // Only this probe waits for the replicas to catch up, which can take any length of time.
        container["readinessProbe"] = build_probe(HTTP_PORT, "/ready", 2, 2);
        if self.has_tls() {
            container["ports"] =
                build_container_ports(&[TCP_PORT, HTTP_PORT, HTTPS_PORT, LINK_PORT]);
        }

        let mut template =
            self.build_pod_template(Component::Hub, &hubs.pod, container, &id.hub_name());
        template["metadata"]["labels"][REPLICATING_LABEL] = json!("true");
        template["spec"]["automountServiceAccountToken"] = json!(false);
        template["spec"]["securityContext"] = self.installation.build_pod_security_context();
        merge_pod_template(&mut template, &hubs.pod_template, &id.build_selector(Component::Hub));
        let mut claim = json!({
            "accessModes": ["ReadWriteOnce"],
            "resources": { "requests": { "storage": hubs.storage.size } },
        });
        if let Some(class) = &hubs.storage.storage_class_name {
            claim["storageClassName"] = json!(class);
        }
        json!({ "spec": {
            "replicas": replicas,
            "serviceName": id.hubs_service_name(),
            // A hub whose node is down must not block the others from starting.
            // `decisions/rollout.rs` limits updates to one hub at a time.
            "podManagementPolicy": "Parallel",
            // Lets the operator protect the other hubs if a new one is ready but unreachable.
            "minReadySeconds": 2,
            // Without an explicit partition, a deleted pod of a low ordinal gets the old template.
            "updateStrategy": { "type": "RollingUpdate", "rollingUpdate": { "partition": 0 } },
            // Scaling the StatefulSet manually skips draining, so it must not delete volumes.
            "persistentVolumeClaimRetentionPolicy":
                { "whenDeleted": spec.deletion_policy, "whenScaled": "Retain" },
            "selector": { "matchLabels": id.build_selector(Component::Hub) },
            "template": template,
            "volumeClaimTemplates": [{ "metadata": { "name": DATA_MOUNT.volume }, "spec": claim }],
        } })
    }

    /// Returns discovery's Deployment.
    pub fn build_discovery_deployment(&self) -> (ObjectKey, Value) {
        let (id, spec) = (self.id, &self.cluster.spec);
        let mut args = vec![
            "discovery".to_owned(),
            format!("--cluster={}", id.name),
            format!("--link-credentials={}", CREDENTIALS_MOUNT.path),
            format!("--log-level={}", spec.log_level.as_str()),
            format_admin_token_flag(),
        ];
        args.extend(
            self.has_tls()
                .then(|| format!("--pod-domain={}", self.installation.format_pod_domain())),
        );
        let mut container = self.installation.build_container(ContainerSpec {
            name: DISCOVERY_CONTAINER,
            program: "nsq-operator",
            args,
            ports: &[LOOKUP_PORT, GATEWAY_PORT],
            mounts: &[CREDENTIALS_MOUNT, ADMIN_MOUNT],
            resources: spec
                .discovery
                .pod
                .resources
                .with_defaults(&Resources::create_discovery_defaults()),
            probe_port: LOOKUP_PORT,
        });
        container["readinessProbe"] = build_probe(LOOKUP_PORT, "/ping", 5, 2);
        container["lifecycle"] = json!({ "preStop": { "sleep": { "seconds": PRE_STOP_SECONDS } } });
        let mut template = self.build_pod_template(
            Component::Discovery,
            &spec.discovery.pod,
            container,
            &id.discovery_name(),
        );
        template["spec"]["serviceAccountName"] = json!(id.discovery_name());
        // A rollout deletes the old pods, so counting them could put all new ones on one node.
        template["spec"]["topologySpreadConstraints"][0]["matchLabelKeys"] =
            json!(["pod-template-hash"]);
        let selector = id.build_selector(Component::Discovery);
        merge_pod_template(&mut template, &spec.discovery.pod_template, &selector);
        let deployment = json!({ "spec": {
            "replicas": spec.discovery.replicas,
            "strategy": { "rollingUpdate": { "maxUnavailable": 0, "maxSurge": 1 } },
            "selector": { "matchLabels": selector },
            "template": template,
        } });
        (self.build_key::<Deployment>(id.discovery_name(), Component::Discovery), deployment)
    }

    fn build_pod_template(
        &self,
        component: Component,
        settings: &PodSettings,
        container: Value,
        credentials_secret: &str,
    ) -> Value {
        let peers = json!({ "matchLabels": self.id.build_selector(component) });
        // A required rule would leave a pod pending on too few nodes, or if its volume is bound to
        // the node of another. Together, these two preferences outweigh the scheduler's scores for
        // resources and images. A spread constraint ignores nodes without its label, so only the
        // anti-affinity covers zones.
        let anti_affinity_terms = [HOSTNAME_LABEL, ZONE_LABEL].map(|topology| {
            let term = json!({ "topologyKey": topology, "labelSelector": peers });
            json!({ "weight": 100, "podAffinityTerm": term })
        });
        let spread_constraint = json!({
            "topologyKey": HOSTNAME_LABEL,
            "maxSkew": 1,
            "whenUnsatisfiable": "ScheduleAnyway",
            "labelSelector": peers,
        });
        json!({
            "metadata": {
                "labels": self.id.build_labels(component),
                "annotations": settings.pod_annotations,
            },
            "spec": {
                "containers": [container],
                "volumes": [
                    CREDENTIALS_MOUNT.build_secret_volume(credentials_secret),
                    ADMIN_MOUNT.build_secret_volume(&self.id.admin_secret_name()),
                ],
                "imagePullSecrets":
                    self.installation.build_pull_secret_references().collect::<Value>(),
                "enableServiceLinks": false,
                "affinity": {
                    "podAntiAffinity": {
                        "preferredDuringSchedulingIgnoredDuringExecution": anti_affinity_terms,
                    },
                },
                "topologySpreadConstraints": [spread_constraint],
                "nodeSelector": settings.node_selector,
                "tolerations": settings.tolerations,
                "priorityClassName": settings.priority_class_name.as_deref().unwrap_or_default(),
            },
        })
    }
}
