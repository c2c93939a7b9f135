//! Which pods may use a topic: as a Topic resource declares it, and as brokers enforce it.

use serde::{Deserialize, Serialize};

#[cfg(feature = "schemars")]
const MAX_SUBJECT_COUNT: usize = 64;

/// The pods that may use a topic. Where a list is unset, a Topic in a member namespace allows that
/// namespace, and a Topic in the cluster's namespace allows every member.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
pub struct TopicAccess {
    /// The only pods that may publish.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schemars", schemars(length(max = MAX_SUBJECT_COUNT)))]
    pub publishers: Option<Vec<Subject>>,
    /// The only pods that may subscribe. A Channel in another namespace requires an entry for that
    /// namespace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schemars", schemars(length(max = MAX_SUBJECT_COUNT)))]
    pub consumers: Option<Vec<Subject>>,
}

/// The pods of a namespace, or those of one of its ServiceAccounts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct Subject {
    /// The pods' namespace. Defaults to the Topic's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[cfg_attr(
        feature = "schemars",
        schemars(length(max = 63), pattern(crate::syntax::NAMESPACE.pattern()))
    )]
    pub namespace: Option<String>,
    /// The pods' ServiceAccount. If unset, every pod of the namespace matches.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[cfg_attr(
        feature = "schemars",
        schemars(length(max = 253), pattern(crate::syntax::RESOURCE_NAME.pattern()))
    )]
    pub service_account: Option<String>,
}

/// A [`Subject`] whose namespace is explicit.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Grantee {
    /// The pods' namespace.
    pub namespace: String,
    /// The pods' ServiceAccount, or `None` for all of them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service_account: Option<String>,
}

/// The owner of a topic or channel, and the pods that may use it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct Rights {
    /// The namespace of the resource that declares or declared it.
    pub owner: String,
    /// The pods that may publish, or `None` for every member.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub publishers: Option<Vec<Grantee>>,
    /// The pods that may subscribe, or `None` for every member.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub consumers: Option<Vec<Grantee>>,
}

impl Rights {
    /// Creates rights that record only their owner, as a channel's do.
    pub fn with_owner(owner: &str) -> Self {
        Self { owner: owner.to_owned(), publishers: None, consumers: None }
    }

    /// Applies the defaults to the `access` of a Topic in the namespace `owner`.
    pub fn resolve(access: &TopicAccess, owner: &str, cluster_namespace: &str) -> Self {
        let to_grantee = |subject: &Subject| Grantee {
            namespace: subject.namespace.as_deref().unwrap_or(owner).to_owned(),
            service_account: subject.service_account.clone(),
        };
        let resolve_list = |subjects: &Option<Vec<Subject>>| match subjects {
            Some(subjects) => Some(subjects.iter().map(to_grantee).collect()),
            None => (owner != cluster_namespace).then(|| vec![to_grantee(&Subject::default())]),
        };
        Self {
            owner: owner.to_owned(),
            publishers: resolve_list(&access.publishers),
            consumers: resolve_list(&access.consumers),
        }
    }

    /// Whether `consumers` has an entry for `namespace`.
    pub fn lists_consumer(&self, namespace: &str) -> bool {
        self.consumers.iter().flatten().any(|consumer| consumer.namespace == namespace)
    }

    /// Whether a Channel in `namespace` is for that namespace alone. It is, unless the topic's owner
    /// has declared it and consumes nothing itself, so that it can only be meant for others.
    pub fn is_channel_private(&self, namespace: &str) -> bool {
        namespace != self.owner || self.lists_consumer(namespace)
    }

    /// Whether some members may not publish or may not subscribe.
    pub fn is_restricted(&self) -> bool {
        self.publishers.is_some() || self.consumers.is_some()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_unset_list_allows_a_member_owner_or_else_every_member() {
        let access = json!({"publishers": [{"serviceAccount": "checkout"}, {"namespace": "shop"}]});
        let access: TopicAccess = serde_json::from_value(access).unwrap();
        let expected = json!({
            "owner": "payments",
            "publishers": [
                {"namespace": "payments", "serviceAccount": "checkout"},
                {"namespace": "shop"},
            ],
            "consumers": [{"namespace": "payments"}],
        });
        assert_eq!(json!(Rights::resolve(&access, "payments", "messaging")), expected);
        assert_eq!(Rights::resolve(&access, "messaging", "messaging").consumers, None);
        assert!(
            !Rights::resolve(&TopicAccess::default(), "messaging", "messaging").is_restricted()
        );
    }
}
