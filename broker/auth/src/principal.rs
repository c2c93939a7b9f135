use std::fmt;

use serde::{Deserialize, Serialize};

/// Who makes a request.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum Principal {
    /// An administrator or a component of the cluster.
    Administrator,
    /// A user who may edit Topics and Channels in `namespace`, with the user name if it is known.
    NamespaceAdministrator { namespace: String, user: Option<String> },
    /// A pod of a member namespace, with its ServiceAccount if that is known.
    Workload { namespace: String, service_account: Option<String> },
    /// A client that may connect, but has no identity.
    Anonymous,
}

impl Principal {
    /// The namespace for which the principal acts.
    pub fn namespace(&self) -> Option<&str> {
        match self {
            Self::NamespaceAdministrator { namespace, .. } | Self::Workload { namespace, .. } => {
                Some(namespace)
            }
            Self::Administrator | Self::Anonymous => None,
        }
    }
}

impl fmt::Display for Principal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Administrator => write!(formatter, "an administrator of the cluster"),
            Self::NamespaceAdministrator { namespace, user: Some(user) } => {
                write!(formatter, "the user {user:?} of the namespace {namespace}")
            }
            Self::NamespaceAdministrator { namespace, user: None } => {
                write!(formatter, "an administrator of the namespace {namespace}")
            }
            Self::Workload { namespace, service_account: Some(name) } => {
                write!(formatter, "the ServiceAccount {namespace}/{name}")
            }
            Self::Workload { namespace, service_account: None } => {
                write!(formatter, "a pod of the namespace {namespace}")
            }
            Self::Anonymous => write!(formatter, "a client without an identity"),
        }
    }
}
