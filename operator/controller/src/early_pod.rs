//! Lets a pod be created before its NsqCluster.
//!
//! A controller retries a rejected pod, but `kubectl apply` does not. So a pod without a controller
//! gets a sidecar that reads the cluster's settings from the sidecars' Secret. The kubelet starts no
//! container until that Secret exists, which it does only in a member namespace.

use std::collections::BTreeMap;

use kube::api::ObjectMeta;
use nsq_api::names::{BROKER_CONTAINER, ClusterId};
use nsq_api::{NsqCluster, NsqClusterSpec, Resources};
use nsq_net::Role;
use serde_json::{Value, json};

use crate::installation::Installation;
use crate::mount::CREDENTIALS_MOUNT;

/// The key of nsqd's config file in the sidecars' Secret.
pub const SIDECAR_CONFIG_KEY: &str = "sidecar.toml";

/// Returns the cluster `id` with the default spec, from which an early pod's sidecar is built.
pub fn create_placeholder_cluster(id: &ClusterId) -> NsqCluster {
    let (name, namespace) = (Some(id.name.clone()), Some(id.namespace.clone()));
    let metadata = ObjectMeta { name, namespace, ..ObjectMeta::default() };
    NsqCluster { metadata, spec: NsqClusterSpec::default(), status: None }
}

impl Installation {
    /// Returns the config file with the settings of `cluster` for a sidecar.
    pub fn format_sidecar_config(&self, cluster: &NsqCluster) -> String {
        let format_line = |(flag, mut values): (String, Vec<String>)| match flag.as_str() {
            "auth-http-address" => format!("auth_http_addresses = {}\n", json!(values)),
            // A JSON string is a TOML string too.
            _ => format!("{} = {}\n", flag.replace('-', "_"), json!(values.pop())),
        };
        self.collect_cluster_flags(cluster).into_iter().map(format_line).collect()
    }

    /// Replaces the flags that the sidecar of `pod` has from `placeholder` with the config file.
    pub fn defer_cluster_flags(&self, pod: &mut Value, placeholder: &NsqCluster) {
        let flags = self.collect_cluster_flags(placeholder);
        let config_flag =
            json!(format!("--config={}/{SIDECAR_CONFIG_KEY}", CREDENTIALS_MOUNT.path));
        let containers = pod["spec"]["initContainers"].as_array_mut().into_iter().flatten();
        for sidecar in containers.filter(|container| container["name"] == BROKER_CONTAINER) {
            let Some(args) = sidecar["args"].as_array_mut() else { continue };
            args.retain(|arg| {
                *arg != config_flag
                    && split_flag(arg).is_none_or(|(name, _)| !flags.contains_key(name))
            });
            args.push(config_flag.clone());
        }
    }

    /// Returns the values of each flag that all sidecars of `cluster` share. `--default-acks` is not
    /// among them: an early pod uses the strongest level until it has the catalog.
    fn collect_cluster_flags(&self, cluster: &NsqCluster) -> BTreeMap<String, Vec<String>> {
        let args = vec![format!("--handoff-after={}", cluster.spec.handoff_after)];
        let container =
            self.build_broker_container(cluster, Role::Sidecar, args, &[], Resources::default());
        let mut flags = BTreeMap::<_, Vec<_>>::new();
        let args = container["args"].as_array().into_iter().flatten().filter_map(split_flag);
        // Tools recognize a sidecar by its role, and only the kubelet can expand a variable.
        for (name, value) in args.filter(|(name, value)| *name != "role" && !value.contains("$(")) {
            flags.entry(name.to_owned()).or_default().push(value.to_owned());
        }
        flags
    }
}

fn split_flag(arg: &Value) -> Option<(&str, &str)> {
    arg.as_str()?.strip_prefix("--")?.split_once('=')
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_cluster() -> NsqCluster {
        create_placeholder_cluster(&ClusterId {
            namespace: "shop".to_owned(),
            name: "main".to_owned(),
        })
    }

    #[test]
    fn config_file_has_the_settings_of_the_cluster() {
        let mut cluster = create_cluster();
        let spec = "{maxMessageSize: 2Mi, handoffAfter: 1s, tls: {mode: Required}, auth: {servers: ['http://a', 'http://b']}}";
        cluster.spec = serde_yaml::from_str(spec).unwrap();
        let config = Installation::example().format_sidecar_config(&cluster);
        for expected in [
            r#"max_msg_size = "2097152""#,
            r#"handoff_after = "1s""#,
            r#"tls_required = "true""#,
            r#"auth_http_addresses = ["http://a","http://b"]"#,
        ] {
            assert!(config.lines().any(|line| line == expected), "{config}");
        }
        assert!(!config.contains("POD_"), "{config}");
    }

    #[test]
    fn early_sidecar_keeps_only_the_flags_of_its_pod() {
        let args =
            ["--name=$(POD_NAME)", "--max-msg-size=1", "--handoff-after=1s", "--drain-timeout=9s"];
        let mut pod = json!({ "spec": { "initContainers": [{ "name": "nsqd", "args": args }] } });
        // The API server may call the webhook again.
        for _ in 0..2 {
            Installation::example().defer_cluster_flags(&mut pod, &create_cluster());
            assert_eq!(
                pod["spec"]["initContainers"][0]["args"],
                json!([args[0], args[3], "--config=/etc/kube-nsq/link/sidecar.toml"])
            );
        }
    }
}
