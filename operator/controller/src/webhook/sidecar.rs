//! Injects the sidecar into a pod's spec.

use std::collections::BTreeMap;

use anyhow::ensure;
use nsq_api::names::{BROKER_CONTAINER, BROKER_PORTS, ClusterId};
use nsq_api::{NsqCluster, keys};
use nsq_net::Role;
use nsq_settings::Acks;
use serde_json::{Value, json};

use super::overrides::apply_overrides;
use super::platform;
use crate::container::build_field_env;
use crate::decisions::resource_set::{TopicKey, TopicResource, get_namespace};
use crate::installation::Installation;
use crate::mount::{CREDENTIALS_MOUNT, DATA_MOUNT, Mount};
use crate::pod_spec::{get_or_insert_array, iter_array, iter_containers};
use crate::resource_policy::ResourcePolicy;

/// Hides the pod's API token: Kubernetes mounts it in each container that has no mount at this
/// path.
const TOKEN_MASK_MOUNT: Mount =
    Mount { volume: "nsq-no-token", path: "/var/run/secrets/kubernetes.io/serviceaccount" };
const SIDECAR_MOUNTS: [Mount; 3] = [DATA_MOUNT, CREDENTIALS_MOUNT, TOKEN_MASK_MOUNT];

const DEFAULT_GRACE_SECONDS: u64 = 30;
/// The sidecar stops draining this long before SIGKILL, so that it can log its unsent messages.
const EXIT_MARGIN_MS: u64 = 2000;
/// The kubelet allows 2 s after SIGTERM, however short the grace period.
const MIN_DRAIN_MS: u64 = 1500;

/// A pod that exceeds its volume's size limit is evicted, so that limit is 125% of the broker's
/// disk limit plus this.
const VOLUME_HEADROOM_BYTES: u64 = 64 << 20;

/// Bounds a pod's size. An omitted topic has the stronger default until the catalog arrives.
const MAX_WEAKER_ACKS_FLAGS: usize = 500;

/// Injects the sidecar of one cluster.
pub struct SidecarInjector<'a> {
    installation: &'a Installation,
    cluster: &'a NsqCluster,
    topics: &'a [TopicResource],
    resource_policy: &'a ResourcePolicy,
}

impl<'a> SidecarInjector<'a> {
    /// Creates an injector for `cluster`. `topics` are from [`select_topics`], and `resource_policy`
    /// is that of the pod's namespace.
    pub fn new(
        installation: &'a Installation,
        cluster: &'a NsqCluster,
        topics: &'a [TopicResource],
        resource_policy: &'a ResourcePolicy,
    ) -> Self {
        Self { installation, cluster, topics, resource_policy }
    }

    /// Adds the sidecar and its volumes to `pod` in `namespace`, unless it has them. Returns the
    /// warnings for the admission response.
    pub fn inject(&self, pod: &mut Value, namespace: &str) -> anyhow::Result<Vec<String>> {
        let id = ClusterId::from_cluster(self.cluster);
        // Services must distinguish clusters with the same name, and cannot select by an absent
        // label.
        pod["metadata"]["labels"][keys::CLUSTER_NAMESPACE_LABEL] = json!(id.namespace);
        let credentials = CREDENTIALS_MOUNT.build_secret_volume(&id.sidecars_name(namespace));
        if is_injected(&pod["spec"], &credentials) {
            return Ok(Vec::new());
        }
        check_pod_compatibility(&pod["spec"])?;
        let settings =
            apply_overrides(&self.cluster.spec.sidecar, &pod["metadata"]["annotations"])?;
        platform::mark_volumes_evictable(pod, &[DATA_MOUNT.volume, TOKEN_MASK_MOUNT.volume]);

        let spec = &mut pod["spec"];
        let grace_seconds =
            spec["terminationGracePeriodSeconds"].as_u64().unwrap_or(DEFAULT_GRACE_SECONDS);
        let drain_ms =
            grace_seconds.saturating_mul(1000).saturating_sub(EXIT_MARGIN_MS).max(MIN_DRAIN_MS);
        let disk_bytes = settings.disk_limit.to_bytes();
        let mut args = vec![
            format!("--max-disk-bytes={disk_bytes}"),
            format!("--handoff-after={}", self.cluster.spec.handoff_after),
            format!("--drain-timeout={drain_ms}ms"),
            format!("--pod-identity={namespace}/$(POD_SERVICE_ACCOUNT)"),
        ];
        args.extend(self.build_acks_flags());
        let resources =
            platform::resolve_resources(&settings.resources, self.resource_policy, spec);
        let mut container = self.installation.build_broker_container(
            self.cluster,
            Role::Sidecar,
            args,
            &SIDECAR_MOUNTS,
            resources,
        );
        container["restartPolicy"] = json!("Always");
        platform::configure_probes(&mut container, spec);
        if self.installation.platform_assigns_user() {
            platform::adapt_to_assigned_user(&mut container, spec);
        }
        // A later webhook may change the ServiceAccount.
        get_or_insert_array(&mut container, "env")
            .push(build_field_env("POD_SERVICE_ACCOUNT", "spec.serviceAccountName"));

        let volume_size = json!((disk_bytes + disk_bytes / 4 + VOLUME_HEADROOM_BYTES).to_string());
        // If any container limits ephemeral storage, the volume counts against the sum of the
        // limits.
        if iter_containers(spec)
            .any(|container| !container["resources"]["limits"]["ephemeral-storage"].is_null())
        {
            container["resources"]["limits"]["ephemeral-storage"] = volume_size.clone();
            container["resources"]["requests"]["ephemeral-storage"] = json!("1Mi");
        }

        let index = platform::find_sidecar_index(spec);
        get_or_insert_array(spec, "initContainers").insert(index, container);
        get_or_insert_array(spec, "volumes").extend([
            json!({ "name": DATA_MOUNT.volume, "emptyDir": { "sizeLimit": volume_size } }),
            json!({ "name": TOKEN_MASK_MOUNT.volume, "emptyDir": {} }),
            credentials,
        ]);
        for secret in self.installation.build_pull_secret_references() {
            if !get_or_insert_array(spec, "imagePullSecrets").contains(&secret) {
                get_or_insert_array(spec, "imagePullSecrets").push(secret);
            }
        }

        Ok(Vec::from_iter((grace_seconds < 2).then(|| {
            format!(
                "terminationGracePeriodSeconds is {grace_seconds}; a value below 2 may leave \
                 the NSQ sidecar no time to hand off its messages"
            )
        })))
    }

    /// Returns the `acks` settings that the sidecar uses until it has the catalog from a hub. Among
    /// conflicting Topics, the strictest applies.
    fn build_acks_flags(&self) -> Vec<String> {
        let default_acks = self.cluster.spec.default_acks;
        let mut strictest = BTreeMap::new();
        let is_in_cluster = |topic: &&TopicResource| {
            Some(&topic.spec.cluster) == self.cluster.metadata.name.as_ref()
        };
        for topic in self.topics.iter().filter(is_in_cluster) {
            let acks = strictest.entry(topic.topic_name()).or_insert(Acks::Local);
            *acks = topic.spec.settings.acks.unwrap_or(default_acks).max(*acks);
        }
        let stronger = strictest.iter().filter(|(_, acks)| **acks > default_acks);
        let weaker = strictest.iter().filter(|(_, acks)| **acks < default_acks);
        let topic_flags = (stronger.chain(weaker.take(MAX_WEAKER_ACKS_FLAGS)))
            .map(|(topic, acks)| format!("--acks={topic}={acks}"));
        [format!("--default-acks={default_acks}")].into_iter().chain(topic_flags).collect()
    }
}

/// Returns the Topics whose `acks` a sidecar in `namespace` needs: those of that namespace and of the
/// cluster's, and some that let it publish. Other members must not be able to fill its pod's spec.
pub fn select_topics(
    id: &ClusterId,
    namespace: &str,
    mut topics: Vec<TopicResource>,
) -> Vec<TopicResource> {
    topics.retain(|topic| TopicKey::from_topic(topic).is_in_cluster(id));
    let (mut selected, mut foreign): (Vec<_>, Vec<_>) = (topics.into_iter())
        .partition(|topic| [namespace, &id.namespace].contains(&get_namespace(&**topic)));
    foreign.retain(|topic| {
        let mut publishers = topic.spec.access.publishers.iter().flatten();
        topic.status.as_ref().is_some_and(|status| status.sync.revision.is_some())
            && publishers.any(|subject| subject.namespace.as_deref() == Some(namespace))
    });
    foreign.sort_by(|left, right| left.topic_name().cmp(right.topic_name()));
    selected.extend(foreign.into_iter().take(MAX_WEAKER_ACKS_FLAGS));
    selected
}

fn is_injected(spec: &Value, credentials: &Value) -> bool {
    let get_secret_name = |volume: &Value| volume["secret"]["secretName"].clone();
    iter_array(&spec["initContainers"]).any(|container| container["name"] == BROKER_CONTAINER)
        && iter_array(&spec["volumes"])
            .any(|volume| get_secret_name(volume) == get_secret_name(credentials))
}

/// Fails if the pod's networking, container names, ports or volume names conflict with the sidecar.
fn check_pod_compatibility(spec: &Value) -> anyhow::Result<()> {
    ensure!(
        spec["hostNetwork"] != true,
        "a pod with hostNetwork cannot have an NSQ sidecar, which would serve the whole node; \
         remove the label {} and publish to the cluster's Service, which needs access: Open",
        keys::CLUSTER_LABEL
    );
    ensure!(
        spec["dnsPolicy"] != "Default",
        "the NSQ sidecar finds its hubs through the cluster's DNS, which dnsPolicy Default disables"
    );
    for container in iter_containers(spec) {
        let name = &container["name"];
        ensure!(
            name != BROKER_CONTAINER,
            "the NSQ sidecar needs the container name {name}; remove or rename that container"
        );
        for port in iter_array(&container["ports"]).filter(|port| port["protocol"] != "UDP") {
            let number = &port["containerPort"];
            let is_available = BROKER_PORTS.iter().all(|broker_port| *number != broker_port.number);
            ensure!(
                is_available,
                "the NSQ sidecar needs port {number}, which container {name} declares"
            );
        }
    }
    for name in iter_array(&spec["volumes"]).map(|volume| &volume["name"]) {
        let is_available = SIDECAR_MOUNTS.iter().all(|mount| name != mount.volume);
        ensure!(is_available, "the NSQ sidecar needs the volume name {name}; rename that volume");
    }
    Ok(())
}

#[cfg(test)]
mod platform_tests;
#[cfg(test)]
mod tests;
