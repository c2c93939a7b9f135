//! The one decision about what a principal may do with a topic or channel.

#[cfg(test)]
mod tests;

use std::fmt;

use nsq_settings::{Grantee, Rights};

use crate::Principal;

/// What a principal requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Publishes to a topic.
    Publish,
    /// Subscribes to a channel, or creates it.
    Subscribe,
    /// Browses, pauses, empties, rewinds, redrives or deletes.
    Administer,
}

/// A topic or one of its channels, with what the catalog records about it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Resource<'a> {
    /// The topic's name.
    pub topic: &'a str,
    /// The channel's name, or `None` for the topic itself.
    pub channel: Option<&'a str>,
    /// `None` if the topic has no owner.
    pub topic_rights: Option<&'a Rights>,
    /// The namespace that owns the channel, if one does.
    pub channel_owner: Option<&'a str>,
    /// The cluster has `autoCreateTopics: false`, and this is neither a declared topic nor the
    /// dead-letter topic of a declared channel.
    pub lacks_required_declaration: bool,
}

/// A denied request.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{principal} may not {action} {resource}: {requirement}")]
pub struct Denial {
    principal: Principal,
    action: Action,
    resource: String,
    requirement: String,
}

/// Fails unless `principal` may perform `action` on `resource`.
pub fn authorize(
    principal: &Principal,
    action: Action,
    resource: Resource<'_>,
) -> Result<(), Denial> {
    match find_unmet_requirement(principal, action, resource) {
        None => Ok(()),
        Some(requirement) => Err(Denial {
            principal: principal.clone(),
            action,
            resource: resource.to_string(),
            requirement,
        }),
    }
}

fn find_unmet_requirement(
    principal: &Principal,
    action: Action,
    resource: Resource<'_>,
) -> Option<String> {
    if *principal == Principal::Administrator {
        return None;
    }
    let topic_owner = resource.topic_rights.map(|rights| rights.owner.as_str());
    // The retained messages of a deleted Topic can still be consumed.
    let is_draining = action == Action::Subscribe && topic_owner.is_some();
    if resource.lacks_required_declaration && action != Action::Administer && !is_draining {
        return Some(
            "no Topic declares it, and spec.autoCreateTopics of the NsqCluster is false".into(),
        );
    }
    let private_owner = resource.channel_owner.filter(|owner| {
        resource.topic_rights.is_none_or(|rights| rights.is_channel_private(owner))
    });
    let is_withdrawn =
        |owner| resource.topic_rights.is_some_and(|rights| !rights.lists_consumer(owner));
    let is_administrator_of = |owner: &str| matches!(principal, Principal::NamespaceAdministrator { namespace, .. } if namespace == owner);
    let check_list = |field: &str, get_list: fn(&Rights) -> &Option<Vec<Grantee>>| {
        let rights = resource.topic_rights?;
        let is_listed = get_list(rights).as_ref()?.iter().any(|entry| is_match(entry, principal));
        let owner = &rights.owner;
        (!is_listed && !is_administrator_of(owner)).then(|| {
            format!("it is not in spec.access.{field} of the Topic in the namespace {owner}")
        })
    };
    let check_consumers = || check_list("consumers", |rights| &rights.consumers);
    match (action, private_owner) {
        (Action::Publish, _) => check_list("publishers", |rights| &rights.publishers),
        (Action::Subscribe, _) if topic_owner.is_none() => None,
        // The backlog of a former consumer counts against the quota of the topic's owner.
        (Action::Administer, Some(owner))
            if is_withdrawn(owner) && topic_owner.is_some_and(is_administrator_of) =>
        {
            None
        }
        (_, Some(owner)) if principal.namespace() != Some(owner) => {
            let cause = format!("its Channel is in the namespace {owner}, and no other may use it");
            (action == Action::Subscribe).then(check_consumers).flatten().or(Some(cause))
        }
        (Action::Subscribe, _) => check_consumers(),
        (Action::Administer, Some(owner)) if is_administrator_of(owner) => check_consumers(),
        (Action::Administer, _) => match private_owner.or(topic_owner) {
            Some(owner) if is_administrator_of(owner) => None,
            Some(owner) => Some(format!("only the administrators of the namespace {owner} may")),
            None => Some("no Topic declares it, so only the cluster's administrators may".into()),
        },
    }
}

fn is_match(grantee: &Grantee, principal: &Principal) -> bool {
    let is_account_match = match principal {
        Principal::Workload { service_account, .. } => {
            grantee.service_account.is_none() || grantee.service_account == *service_account
        }
        // A namespace's administrator can run a pod with any of its ServiceAccounts.
        _ => true,
    };
    is_account_match && principal.namespace() == Some(&grantee.namespace)
}

impl fmt::Display for Action {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Publish => "publish to",
            Self::Subscribe => "subscribe to",
            Self::Administer => "administer",
        })
    }
}

impl fmt::Display for Resource<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.channel {
            Some(channel) => write!(formatter, "the channel {}/{channel}", self.topic),
            None => write!(formatter, "the topic {}", self.topic),
        }
    }
}
