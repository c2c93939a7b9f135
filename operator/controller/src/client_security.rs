//! Client TLS and AUTH: the brokers' flags, and the host names in their certificates.
//!
//! A broker presents its link certificate to clients too, so no second one is issued, mounted or
//! renewed. Pod addresses change, so the certificate has a wildcard for the DNS names of a
//! namespace's pods, and lookup returns those names.

use nsq_api::names::ClusterId;
use nsq_api::{AuthMethod, NsqCluster, TlsMode};
use nsq_net::Role;

use crate::installation::Installation;
use crate::mount::CREDENTIALS_MOUNT;

/// The key of `auth.caBundle` in the brokers' Secrets.
pub const AUTH_CA_KEY: &str = "auth-ca.crt";

/// Returns the broker flags for the `tls` and `auth` settings of `cluster`.
pub fn build_security_flags(cluster: &NsqCluster, role: Role) -> Vec<String> {
    let (mode, auth, directory) =
        (cluster.spec.tls.mode, &cluster.spec.auth, CREDENTIALS_MOUNT.path);
    let mut flags = Vec::new();
    if mode != TlsMode::Disabled {
        flags.push(format!("--tls-cert={directory}/tls.crt"));
        flags.push(format!("--tls-key={directory}/tls.key"));
        flags.push(format!("--tls-required={}", mode == TlsMode::Required));
        // A sidecar accepts publishes only from its own pod, so it needs no HTTPS port.
        flags.extend((role == Role::Sidecar).then(|| "--https-address=".to_owned()));
    }
    if !auth.servers.is_empty() {
        let method = match auth.method {
            AuthMethod::Get => "Get",
            AuthMethod::Post => "Post",
        };
        flags.extend(auth.servers.iter().map(|url| format!("--auth-http-address={url}")));
        flags.push(format!("--auth-http-request-method={method}"));
        let ca_flag = format!("--tls-root-ca-file={directory}/{AUTH_CA_KEY}");
        flags.extend(auth.ca_bundle.is_some().then_some(ca_flag));
    }
    flags
}

impl Installation {
    /// Returns the hosts by which clients address a `role` in `namespace`. They are independent of
    /// `tls.mode`, so enabling TLS requires no new certificate.
    pub fn list_certificate_hosts(
        &self,
        cluster: &NsqCluster,
        role: Role,
        namespace: &str,
    ) -> Vec<String> {
        let pod_wildcard = format!("*.{namespace}.{}", self.format_pod_domain());
        let mut hosts = vec![pod_wildcard, "localhost".to_owned(), "127.0.0.1".to_owned()];
        match role {
            Role::Discovery => hosts.clear(),
            Role::Sidecar => {}
            Role::Hub => {
                let (name, domain) = (
                    ClusterId::from_cluster(cluster).name,
                    self.service_domain().trim_end_matches('.'),
                );
                hosts.extend(
                    ["", ".svc", &format!(".{domain}")]
                        .map(|suffix| format!("{name}.{namespace}{suffix}")),
                );
                hosts.push(name);
                hosts.extend(cluster.spec.tls.extra_hosts.iter().cloned());
            }
        }
        hosts
    }
}

#[cfg(test)]
mod tests {
    use nsq_api::names::format_pod_host;

    use super::*;

    #[test]
    fn pod_host_is_one_label_below_its_namespace() {
        let installation = Installation::from_flags(&[], "svc.svc.test.");
        let format_host = |address: &str| {
            format_pod_host(address.parse().unwrap(), "shop", &installation.format_pod_domain())
        };
        assert_eq!(format_host("10.244.1.5"), "10-244-1-5.shop.pod.svc.test");
        assert_eq!(format_host("fd00:a::"), "fd00-a-0-0-0-0-0-0.shop.pod.svc.test");
    }

    #[test]
    fn auth_method_flag_keeps_its_spelling() {
        for method in ["Get", "Post"] {
            let auth = serde_json::json!({ "servers": ["http://auth"], "method": method });
            let cluster = serde_json::json!({ "metadata": {}, "spec": { "auth": auth } });
            assert_eq!(
                build_security_flags(&serde_json::from_value(cluster).unwrap(), Role::Hub),
                [
                    "--auth-http-address=http://auth",
                    &format!("--auth-http-request-method={method}")
                ]
            );
        }
    }
}
