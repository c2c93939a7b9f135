//! The volumes that the containers of hubs, sidecars and discovery mount.

use serde_json::{Value, json};

/// A volume's name and its mount path.
#[derive(Clone, Copy)]
pub struct Mount {
    pub volume: &'static str,
    pub path: &'static str,
}

/// The broker's data directory.
pub const DATA_MOUNT: Mount = Mount { volume: "nsq-data", path: "/data" };
/// The Secret with the link certificate, its key and the CA bundle.
pub const CREDENTIALS_MOUNT: Mount = Mount { volume: "nsq-link", path: "/etc/kube-nsq/link" };
/// The Secret with the admin token.
pub const ADMIN_MOUNT: Mount = Mount { volume: "nsq-admin", path: "/etc/kube-nsq/admin" };
/// The key of the token in that Secret.
pub const ADMIN_TOKEN_KEY: &str = "token";

impl Mount {
    /// Returns a pod volume that backs this mount with the Secret `secret_name`.
    pub fn build_secret_volume(self, secret_name: &str) -> Value {
        json!({ "name": self.volume, "secret": { "secretName": secret_name } })
    }
}

/// Returns the flag that points a hub or discovery to the mounted admin token.
pub fn format_admin_token_flag() -> String {
    format!("--admin-token-file={}/{ADMIN_TOKEN_KEY}", ADMIN_MOUNT.path)
}
