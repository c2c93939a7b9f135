//! Decides what the peer of a data link may do at a hub.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use nsq_auth::{Action, Principal};
use nsq_catalog::{Catalog, CatalogKey, CatalogUpdate};
use nsq_net::Role;
use nsq_peer::{Handoff, RIGHTS_VERSION, Totals, check_rights};
use tokio::time::Instant;

use crate::Broker;
use crate::services::{AccessDenied, PublishCache};

/// How long a sidecar may still hand off after it loses the right to publish. It has acknowledged
/// messages until it received the change, and holds them for a second by default.
const REVOCATION_GRACE_PERIOD: Duration = Duration::from_secs(3);

/// Bounds the cache of a link whose ephemeral topics keep changing.
const MAX_CACHED_TOPIC_COUNT: usize = 1024;

/// Sidecars enforce the quotas, but can pass them concurrently, and then hold messages.
const QUOTA_FACTOR: u32 = 2;

/// The authenticated peer of a link.
#[derive(Clone, Debug)]
pub struct LinkPeer {
    pub role: Role,
    /// The namespace in a sidecar's certificate, and the link's source address.
    pub pod: Option<(String, IpAddr)>,
}

impl From<Role> for LinkPeer {
    fn from(role: Role) -> Self {
        Self { role, pod: None }
    }
}

/// The principal of one link, and its cached decisions.
pub struct LinkRights {
    broker: Arc<Broker>,
    principal: Principal,
    address: Option<IpAddr>,
    link_version: u32,
    publish_cache: PublishCache,
    /// The topics that were allowed before a change, each with the end of its grace period.
    grace_deadlines: BTreeMap<String, Instant>,
    /// Whether the open subscriptions must be authorized again.
    has_changed: bool,
}

impl LinkRights {
    /// A hub is an administrator, and a sidecar has the rights of its pod.
    pub fn new(broker: Arc<Broker>, peer: LinkPeer, link_version: u32) -> Self {
        let (namespace, address) = peer.pod.unzip();
        let principal = match (peer.role, namespace) {
            (Role::Hub | Role::Discovery, _) => Principal::Administrator,
            (Role::Sidecar, Some(namespace)) => {
                Principal::Workload { namespace, service_account: None }
            }
            (Role::Sidecar, None) => Principal::Anonymous,
        };
        let access_changes = broker.catalog().watch_access_changes();
        let mut rights = Self {
            publish_cache: PublishCache::new(access_changes, MAX_CACHED_TOPIC_COUNT),
            grace_deadlines: BTreeMap::new(),
            has_changed: false,
            broker,
            principal,
            address,
            link_version,
        };
        rights.update_identity();
        rights
    }

    /// Whether the peer is a hub, to which no restriction applies.
    pub fn is_administrator(&self) -> bool {
        self.principal == Principal::Administrator
    }

    /// Takes the ServiceAccount from the pod at the link's address, if that is in the certificate's
    /// namespace. A link can open before discovery lists its pod, and outlives discovery.
    pub fn update_identity(&mut self) {
        let allowlist = self.broker.access().allowlist();
        if let Some(identity) = self.address.and_then(|address| allowlist.find_identity(address))
            && self.principal.namespace() == Some(&identity.namespace)
            && std::mem::replace(&mut self.principal, identity.into()) != self.principal
        {
            self.publish_cache.take_topics();
            self.has_changed = true;
        }
    }

    /// Returns whether the principal or the access rules have changed since the last call.
    pub fn take_changed(&mut self) -> bool {
        self.invalidate_cache();
        std::mem::take(&mut self.has_changed)
    }

    /// Fails unless the peer may publish to `topic`, and to the topics that the dead letters in
    /// `handoff` are from, where a redrive would put them.
    pub fn authorize_handoff(
        &mut self,
        topic: &str,
        handoff: &Handoff,
    ) -> Result<(), AccessDenied> {
        if self.is_administrator() {
            return Ok(());
        }
        let origins = handoff.list_origin_topics();
        // The name's length is not bounded yet. An invalid name is that of no topic.
        let origins =
            origins.iter().map(String::as_str).filter(|topic| nsq_protocol::name::is_valid(topic));
        let result =
            [topic].into_iter().chain(origins).try_for_each(|name| self.check_publish(name));
        let result = result.and_then(|()| match self.broker.topics().contains(topic) {
            true => Ok(()),
            false => self.admit_creation(&CatalogKey::for_topic(topic)),
        });
        self.record_denial(Action::Publish, result)
    }

    /// Fails unless the peer may prefetch from `channel`. A released sidecar would relay the
    /// messages of a restricted topic to any member.
    pub fn authorize_subscription(&self, topic: &str, channel: &str) -> Result<(), AccessDenied> {
        let is_released_sidecar = self.link_version < RIGHTS_VERSION && !self.is_administrator();
        let result = self.check(Action::Subscribe, topic, Some(channel)).and_then(|()| {
            if is_released_sidecar
                && self.broker.catalog().read(|catalog| catalog.is_restricted(topic))
            {
                let (principal, topic) = (self.principal.clone(), topic.to_owned());
                return Err(AccessDenied::ReleasedSidecar { principal, topic });
            }
            // A durable channel is created by `merge_update`.
            let key = CatalogKey::for_channel(topic, channel);
            if key.is_ephemeral() { self.admit_creation(&key) } else { Ok(()) }
        });
        self.record_denial(Action::Subscribe, result)
    }

    /// Merges the part of `update` that the peer may make: for a sidecar, some of its creations.
    /// Fails if it has the right to one of them, but no quota.
    pub fn merge_update(&self, update: CatalogUpdate) -> Result<(), AccessDenied> {
        let now = self.broker.node().clock().now().wall;
        self.broker.catalog().edit_catalog(|catalog| {
            if self.is_administrator() {
                catalog.merge(update);
                return Ok(());
            }
            let mut result = Ok(());
            for (key, entry) in update.entries.into_iter().filter(|(key, _)| key.is_valid()) {
                let Some(time) = catalog.limit_creation_time(&key, entry.creation_time(), now)
                else {
                    continue;
                };
                match self.authorize_creation(catalog, &key) {
                    Ok(()) => catalog.merge(CatalogUpdate::from_creations([(key, time)])),
                    Err(denial @ AccessDenied::Quota(_)) => result = Err(denial),
                    Err(_) => {}
                }
            }
            result
        })
    }

    /// Returns the counts in `totals` that the peer can have caused.
    pub fn filter_totals(&mut self, topic: &str, mut totals: Totals) -> Totals {
        if self.check_publish(topic).is_err() {
            totals.published = 0;
        }
        (totals.finished)
            .retain(|channel, _| self.check(Action::Subscribe, topic, Some(channel)).is_ok());
        totals
    }

    fn authorize_creation(
        &self,
        catalog: &mut Catalog,
        key: &CatalogKey,
    ) -> Result<(), AccessDenied> {
        let action = if key.is_topic() { Action::Publish } else { Action::Subscribe };
        let result =
            check_rights(&*catalog, &self.principal, action, &key.topic, key.channel.as_deref())
                .map_err(AccessDenied::from);
        // A sidecar reports everything that it has stored, which is no request to create it.
        if catalog.contains(key) {
            return result;
        }
        self.record_denial(action, result.and_then(|()| self.charge_creation(catalog, key)))
    }

    fn admit_creation(&self, key: &CatalogKey) -> Result<(), AccessDenied> {
        self.broker.catalog().edit_catalog(|catalog| self.charge_creation(catalog, key))
    }

    fn charge_creation(&self, catalog: &mut Catalog, key: &CatalogKey) -> Result<(), AccessDenied> {
        let Some(namespace) = self.principal.namespace() else { return Ok(()) };
        let now = self.broker.node().clock().now().wall;
        Ok(catalog.charge_creation(key, namespace, QUOTA_FACTOR, now)?)
    }

    fn check_publish(&mut self, topic: &str) -> Result<(), AccessDenied> {
        if self.publish_cache.contains(topic) {
            return Ok(());
        }
        self.invalidate_cache();
        match self.check(Action::Publish, topic, None) {
            Ok(()) => self.publish_cache.insert(topic),
            Err(_) if self.grace_deadlines.get(topic).is_some_and(|end| Instant::now() < *end) => {}
            Err(denial) => return Err(denial),
        }
        Ok(())
    }

    fn invalidate_cache(&mut self) {
        if let Some(topics) = self.publish_cache.take_if_stale() {
            let now = Instant::now();
            self.grace_deadlines.retain(|_, deadline| now < *deadline);
            (self.grace_deadlines)
                .extend(topics.into_iter().map(|topic| (topic, now + REVOCATION_GRACE_PERIOD)));
            self.has_changed = true;
        }
    }

    fn check(
        &self,
        action: Action,
        topic: &str,
        channel: Option<&str>,
    ) -> Result<(), AccessDenied> {
        let catalog = self.broker.catalog();
        Ok(catalog
            .read(|catalog| check_rights(catalog, &self.principal, action, topic, channel))?)
    }

    fn record_denial(
        &self,
        action: Action,
        result: Result<(), AccessDenied>,
    ) -> Result<(), AccessDenied> {
        result.inspect_err(|denial| self.broker.access().record_denial(action, denial))
    }
}
