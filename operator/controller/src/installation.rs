//! The settings of this installation of the operator, which apply to every cluster.

use serde_json::{Value, json};

use crate::pki::CertificateLifetime;

/// The flags that configure an [`Installation`].
#[derive(clap::Args)]
pub struct InstallationOptions {
    /// Container image of hubs, sidecars and discovery
    #[arg(long = "image")]
    image: String,
    /// Image pull policy: Always, IfNotPresent or Never
    #[arg(long = "image-pull-policy", default_value = "IfNotPresent")]
    image_pull_policy: String,
    /// Name of an image pull Secret in each pod's namespace (repeatable)
    #[arg(long = "image-pull-secret")]
    image_pull_secret: Vec<String>,
    /// Validity period of certificates; they are renewed after half of it
    #[arg(long = "certificate-lifetime", default_value = "90d")]
    certificate_lifetime: CertificateLifetime,
    /// Set no user or group ID in pods, for a platform that assigns them
    #[arg(long = "platform-assigns-user")]
    platform_assigns_user: bool,
    /// Whether the operator's pods use their nodes' network, which NetworkPolicies must allow for
    #[arg(long = "host-network")]
    host_network: bool,
}

/// The operator's flags, and the DNS domain of the Kubernetes cluster.
pub struct Installation {
    options: InstallationOptions,
    service_domain: String,
}

impl Installation {
    /// Creates the settings, with the DNS domain from this pod's `/etc/resolv.conf`.
    pub fn load(options: InstallationOptions) -> Self {
        let resolv_conf = std::fs::read_to_string("/etc/resolv.conf").unwrap_or_default();
        Self { options, service_domain: parse_service_domain(&resolv_conf) }
    }

    /// The container image of hubs, sidecars and discovery.
    pub fn image(&self) -> &str {
        &self.options.image
    }

    /// The `imagePullPolicy` of those containers.
    pub fn image_pull_policy(&self) -> &str {
        &self.options.image_pull_policy
    }

    /// The validity period of link and webhook certificates.
    pub fn certificate_lifetime(&self) -> CertificateLifetime {
        self.options.certificate_lifetime
    }

    /// Whether the platform assigns each pod's user and group IDs, and rejects other values.
    pub fn platform_assigns_user(&self) -> bool {
        self.options.platform_assigns_user
    }

    /// Whether the operator's connections come from its node's address.
    pub fn uses_host_network(&self) -> bool {
        self.options.host_network
    }

    /// The suffix after the namespace in a Service's DNS name, such as `svc.cluster.local.`.
    pub fn service_domain(&self) -> &str {
        &self.service_domain
    }

    /// Returns the suffix after the namespace in a pod's DNS name, such as `pod.cluster.local`.
    pub fn format_pod_domain(&self) -> String {
        self.service_domain.trim_end_matches('.').replacen("svc", "pod", 1)
    }

    /// Returns the entries for a pod's `imagePullSecrets`.
    pub fn build_pull_secret_references(&self) -> impl Iterator<Item = Value> {
        self.options.image_pull_secret.iter().map(|name| json!({ "name": name }))
    }
}

/// Returns the absolute Service domain, or else `svc`. Brokers resolve the hubs' name repeatedly,
/// and an absolute name takes one query instead of one per search domain.
fn parse_service_domain(resolv_conf: &str) -> String {
    let search_lines = resolv_conf.lines().filter_map(|line| line.strip_prefix("search"));
    let mut domains = search_lines.flat_map(str::split_whitespace);
    let first_domain = domains.next().and_then(|domain| domain.split_once('.'));
    match first_domain
        .map(|(_namespace, suffix)| suffix)
        .filter(|suffix| suffix.starts_with("svc."))
    {
        Some(domain) => format!("{}.", domain.trim_end_matches('.')),
        None => "svc".to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use clap::{Args, FromArgMatches};

    use super::*;

    impl Installation {
        pub fn example() -> Self {
            Self::from_flags(&[], "svc")
        }

        pub fn from_flags(extra_flags: &[&str], service_domain: &str) -> Self {
            let args = ["test", "--image=kube-nsq:1", "--image-pull-secret=pull"];
            let command = InstallationOptions::augment_args(clap::Command::new("test"));
            let matches = command.get_matches_from(args.iter().chain(extra_flags));
            let options = InstallationOptions::from_arg_matches(&matches).unwrap();
            Self { options, service_domain: service_domain.to_owned() }
        }
    }

    #[test]
    fn parses_the_cluster_domain() {
        let resolv_conf = "nameserver 10.96.0.10\nsearch svc.svc.k8s.test svc.k8s.test k8s.test\n";
        assert_eq!(parse_service_domain(resolv_conf), "svc.k8s.test.");
        assert_eq!(parse_service_domain("search corp.test\n"), "svc");
    }
}
