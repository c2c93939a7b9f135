//! Decides whether a namespace may declare an NSQ name.
//!
//! The stored desired state has the owners of the names that are declared. For any other name, the
//! operator reads the hubs' catalog, which also has retained topics and those that clients created.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use nsq_api::NsqCluster;
use nsq_api::config_map::Membership;
use nsq_catalog::{CatalogKey, DeclaredTopic, DesiredState, NameCounts, NameRecord};
use nsq_settings::Rights;

use super::resource_set::{ResourceSet, get_namespace};

/// A member may declare a name that clients created up to this long before, since one
/// `kubectl apply` starts pods and creates their Topics together.
const ADOPTION_PERIOD: Duration = Duration::from_mins(5);
/// Bounds the hubs' response. A reconcile may read no more than this.
pub const NAMES_PER_REQUEST: usize = 1000;

pub type NameRecords = HashMap<CatalogKey, NameRecord>;
/// The declared and retained names in the catalog, by namespace.
pub type OwnedCounts = BTreeMap<String, NameCounts>;

/// What is known about the owner of a name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ownership<'a> {
    /// The catalog's record has not been read.
    Unknown,
    Free,
    /// Clients have created it.
    Unowned {
        first_creation_time: u64,
    },
    Owned(&'a str),
}

/// The reason that a namespace cannot declare a name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClaimError<'a> {
    OwnerUnknown,
    OwnedBy(&'a str),
    /// By `spec.members.topicOwners`.
    AssignedTo(&'a str),
    /// Clients created it before the [`ADOPTION_PERIOD`].
    InUse,
}

/// The owners of one cluster's names, before its next revision.
pub struct NameOwners<'a> {
    cluster: &'a NsqCluster,
    membership: &'a Membership,
    stored: Option<&'a DesiredState>,
    records: NameRecords,
    owned_counts: OwnedCounts,
    /// Whether no member declares or owns a name. The cluster's own namespace then need not wait
    /// for the hubs, which reject a takeover of a retained topic by themselves.
    is_single_tenant: bool,
}

impl<'a> NameOwners<'a> {
    /// Creates the owners that `stored` has, without any of the catalog's records.
    pub fn new(
        cluster: &'a NsqCluster,
        membership: &'a Membership,
        stored: Option<&'a DesiredState>,
        resources: &ResourceSet,
    ) -> Self {
        let topics = resources.topics.iter().map(|topic| get_namespace(&**topic));
        let channels = resources.channels.iter().map(|channel| get_namespace(&*channel.resource));
        let stored_rights =
            stored.iter().flat_map(|state| state.topics.values()).flat_map(|topic| &topic.rights);
        let is_single_tenant = (topics.chain(channels).filter(|name| membership.contains(name)))
            .chain(stored_rights.map(|rights| &*rights.owner))
            .all(|namespace| namespace == get_namespace(cluster));
        Self {
            cluster,
            membership,
            stored,
            records: NameRecords::new(),
            owned_counts: OwnedCounts::new(),
            is_single_tenant,
        }
    }

    /// Adds the catalog's records, which must reflect the stored revision.
    pub fn with_records(self, records: NameRecords, owned_counts: OwnedCounts) -> Self {
        Self { records, owned_counts, ..self }
    }

    /// It is empty unless the catalog's records have been read.
    pub fn owned_counts(&self) -> &OwnedCounts {
        &self.owned_counts
    }

    /// Returns the names in `resources` whose record is needed, taking from each namespace in turn.
    pub fn list_unknown_names(&self, resources: &ResourceSet) -> Vec<CatalogKey> {
        let (mut counts, mut keys) = (HashMap::<_, usize>::new(), Vec::new());
        let mut add_key = |namespace, topic: &str, channel: Option<&str>| {
            let ownership = match channel {
                Some(channel) => self.get_channel_ownership(topic, channel),
                None => self.get_topic_ownership(topic),
            };
            if ownership == Ownership::Unknown && (self.is_member(namespace) || !self.has_history())
            {
                let index = counts.entry(namespace).and_modify(|index| *index += 1).or_default();
                keys.push((*index, CatalogKey::new(topic, channel)));
            }
        };
        for topic in &resources.topics {
            add_key(get_namespace(&**topic), topic.topic_name(), None);
        }
        for (topic, channel) in resources.iter_channels() {
            let (namespace, name) =
                (get_namespace(&*channel.resource), channel.resource.channel_name());
            add_key(namespace, topic, None);
            add_key(namespace, topic, Some(name));
            if let Some(dead_letter) = &channel.resource.spec.settings.dead_letter {
                add_key(namespace, &dead_letter.resolve_topic_name(topic, name), None);
            }
        }
        keys.sort();
        let mut listed = HashSet::new();
        keys.into_iter().map(|(_, key)| key).filter(|key| listed.insert(key.clone())).collect()
    }

    pub fn cluster(&self) -> &'a NsqCluster {
        self.cluster
    }

    pub fn cluster_namespace(&self) -> &'a str {
        get_namespace(self.cluster)
    }

    pub fn is_member(&self, namespace: &str) -> bool {
        self.membership.contains(namespace)
    }

    /// Whether the stored state has every declaration that the hubs have.
    pub fn has_history(&self) -> bool {
        self.stored.is_some_and(|state| !state.is_partial)
    }

    /// Whether `namespace` may declare a name whose ownership is unknown.
    pub fn may_skip_records(&self, namespace: &str) -> bool {
        self.is_single_tenant && namespace == self.cluster_namespace()
    }

    pub fn iter_stored_topics(&self) -> impl Iterator<Item = &'a DeclaredTopic> + use<'a> {
        self.stored.into_iter().flat_map(|state| state.topics.values())
    }

    pub fn get_stored_topic(&self, topic: &str) -> Option<&'a DeclaredTopic> {
        self.stored?.topics.get(topic)
    }

    /// Returns the rights that `topic` has now.
    pub fn get_rights(&self, topic: &str) -> Option<&Rights> {
        match self.get_stored_topic(topic) {
            Some(stored) => stored.rights.as_ref(),
            None => self.records.get(&CatalogKey::for_topic(topic))?.rights.as_ref(),
        }
    }

    pub fn get_topic_ownership(&self, topic: &str) -> Ownership<'_> {
        match self.get_stored_topic(topic) {
            Some(_) => Ownership::Owned(self.get_topic_owner(topic)),
            None => self.get_recorded_ownership(&CatalogKey::for_topic(topic)),
        }
    }

    pub fn get_channel_ownership(&self, topic: &str, channel: &str) -> Ownership<'_> {
        let stored = self.get_stored_topic(topic).filter(|stored| {
            stored.channels.contains_key(channel) || stored.suspended_channels.contains(channel)
        });
        match stored.map(|stored| stored.channel_owners.get(channel)) {
            Some(Some(owner)) => Ownership::Owned(owner),
            Some(None) => Ownership::Owned(self.get_topic_owner(topic)),
            None => self.get_recorded_ownership(&CatalogKey::for_channel(topic, channel)),
        }
    }

    /// Returns the namespace to which `spec.members.topicOwners` assigns `name`.
    pub fn get_assignee(&self, name: &str) -> Option<&'a str> {
        let assignments: &BTreeMap<_, _> = &self.cluster.spec.members.topic_owners;
        assignments.get(name).map(String::as_str)
    }

    /// Checks that `namespace` may declare a name. It may adopt one that clients have created if it
    /// is the cluster's, or if they did so shortly before `claim_time_ns`.
    pub fn check_claim<'b>(
        &self,
        namespace: &str,
        ownership: Ownership<'b>,
        assignee: Option<&'b str>,
        claim_time_ns: u64,
    ) -> Result<(), ClaimError<'b>> {
        let adoption_time = claim_time_ns.saturating_sub(ADOPTION_PERIOD.as_nanos() as u64);
        match (ownership, assignee) {
            (Ownership::Unknown, _) if !self.may_skip_records(namespace) => {
                Err(ClaimError::OwnerUnknown)
            }
            (_, Some(assignee)) if assignee == namespace => Ok(()),
            (Ownership::Owned(owner), _) if owner == namespace => Ok(()),
            (Ownership::Owned(owner), _) => Err(ClaimError::OwnedBy(owner)),
            (_, Some(assignee)) => Err(ClaimError::AssignedTo(assignee)),
            (Ownership::Unowned { first_creation_time }, None)
                if first_creation_time < adoption_time && namespace != self.cluster_namespace() =>
            {
                Err(ClaimError::InUse)
            }
            (Ownership::Unknown | Ownership::Free | Ownership::Unowned { .. }, None) => Ok(()),
        }
    }

    /// What release 0.1.0 declared has no rights, and belongs to the cluster's namespace.
    fn get_topic_owner(&self, topic: &str) -> &str {
        self.get_rights(topic).map_or(self.cluster_namespace(), |rights| &rights.owner)
    }

    fn get_recorded_ownership(&self, key: &CatalogKey) -> Ownership<'_> {
        match self.records.get(key) {
            None => Ownership::Unknown,
            Some(NameRecord { rights: Some(rights), .. }) => Ownership::Owned(&rights.owner),
            Some(NameRecord { was_declared: true, .. }) => {
                Ownership::Owned(self.get_topic_owner(&key.topic))
            }
            Some(&NameRecord { first_creation_time: Some(first_creation_time), .. }) => {
                Ownership::Unowned { first_creation_time }
            }
            Some(_) => Ownership::Free,
        }
    }
}
