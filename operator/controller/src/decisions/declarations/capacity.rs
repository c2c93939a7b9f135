//! Rejects the declarations that the memory of the cluster's pods cannot hold.
//!
//! Only growth is rejected, so a full cluster keeps every declaration, and can still change them.

#[cfg(test)]
mod tests;

use std::collections::HashMap;

use nsq_api::{Members, NsqClusterSpec, Resources};
use nsq_catalog::DeclaredTopic;
use nsq_settings::{ChannelSettings, Rights, TopicSettings};
use serde::Serialize;

use crate::decisions::conditions::Reason;
use crate::decisions::name_owners::NameOwners;
use crate::decisions::outcome::Outcome;

/// A declaration's weight is 1, plus 1 for each time that its JSON has this many bytes.
const JSON_BYTES_PER_WEIGHT: u64 = 512;
/// The memory limit that each unit of weight requires. See docs/limits.md.
const HUB_BYTES_PER_WEIGHT: u64 = 24 << 10;
const DISCOVERY_BYTES_PER_WEIGHT: u64 = 8 << 10;
const SIDECAR_BYTES_PER_WEIGHT: u64 = 4 << 10;
/// What release 0.1.0 accepts with any memory limits.
const MIN_CAPACITY: u64 = 10_000;

/// The total weight that a cluster holds, and what each namespace uses of it.
pub(super) struct Capacity {
    limit: u64,
    /// The component in the NsqCluster's spec whose memory determines `limit`.
    limiting_component: &'static str,
    /// Without a history, a rejection could omit a declaration that the hubs have.
    is_enforced: bool,
    has_members: bool,
    total_weight: u64,
    weights: HashMap<String, u64>,
}

impl Capacity {
    /// Weighs the stored declarations. So a deletion frees capacity in the revision after it.
    pub fn new(owners: &NameOwners) -> Self {
        let spec = &owners.cluster().spec;
        let (limit, limiting_component) = compute_limit(spec);
        let mut weights = HashMap::<&str, u64>::new();
        for topic in owners.iter_stored_topics() {
            let rights = topic.rights.as_ref();
            let owner = rights.map_or(owners.cluster_namespace(), |rights| &rights.owner);
            *weights.entry(owner).or_default() += weigh_topic(topic.settings.as_ref(), rights);
            for (name, settings) in &topic.channels {
                let owner = topic.channel_owners.get(name).map_or(owner, String::as_str);
                *weights.entry(owner).or_default() += weigh_channel(settings, rights);
            }
        }
        Self {
            limit,
            limiting_component,
            is_enforced: owners.has_history(),
            has_members: spec.members != Members::default(),
            total_weight: weights.values().sum(),
            weights: weights.into_iter().map(|(name, weight)| (name.to_owned(), weight)).collect(),
        }
    }

    /// Reserves what `settings` and `rights` add to `stored` and to its dead-letter topics.
    pub fn reserve_topic(
        &mut self,
        stored: Option<&DeclaredTopic>,
        settings: &TopicSettings,
        rights: &Rights,
    ) -> Result<(), Outcome> {
        let channels = stored.iter().flat_map(|stored| stored.channels.values());
        let dead_letter_count =
            channels.filter(|channel| channel.dead_letter.is_some()).count() as u64;
        let weigh = |settings: Option<&TopicSettings>, rights: Option<&Rights>| {
            weigh_topic(settings, rights) + dead_letter_count * weigh_dead_letter_topic(rights)
        };
        let old_weight =
            stored.map_or(0, |topic| weigh(topic.settings.as_ref(), topic.rights.as_ref()));
        self.reserve(&rights.owner, old_weight, weigh(Some(settings), Some(rights)))
    }

    /// Reserves what `settings` adds to `stored`, in a topic with `topic_rights`.
    pub fn reserve_channel(
        &mut self,
        namespace: &str,
        stored: Option<&ChannelSettings>,
        settings: &ChannelSettings,
        topic_rights: Option<&Rights>,
    ) -> Result<(), Outcome> {
        if stored == Some(settings) {
            return Ok(());
        }
        let old_weight = stored.map_or(0, |stored| weigh_channel(stored, topic_rights));
        self.reserve(namespace, old_weight, weigh_channel(settings, topic_rights))
    }

    fn reserve(
        &mut self,
        namespace: &str,
        old_weight: u64,
        new_weight: u64,
    ) -> Result<(), Outcome> {
        let growth = new_weight.saturating_sub(old_weight);
        if growth == 0 || !self.is_enforced {
            return Ok(());
        }
        let weight = self.weights.entry(namespace.to_owned()).or_default();
        let available = self.limit.saturating_sub(self.total_weight - *weight);
        // A namespace leaves a fifth, so that it cannot block the others' new declarations.
        let allowed = if self.has_members { available - available / 5 } else { available };
        if *weight + growth > allowed {
            // It has no count, since each change of one would rewrite every rejected status.
            let message = format!(
                "namespace {namespace} has used its share of the {} declarations that the cluster's \
                 memory holds, and this one counts as {new_weight}; delete some, or ask the \
                 cluster's administrator to raise the memory limit in spec.{}.resources",
                self.limit, self.limiting_component
            );
            return Err(Outcome::reject(Reason::ClusterFull, message));
        }
        *weight += growth;
        self.total_weight += growth;
        Ok(())
    }
}

/// Returns the lowest capacity of a component, and the component's field in `spec`.
fn compute_limit(spec: &NsqClusterSpec) -> (u64, &'static str) {
    let hub_bytes = spec.hubs.pod.resources.resolve_memory_limit(&Resources::create_hub_defaults());
    let discovery_bytes =
        spec.discovery.pod.resources.resolve_memory_limit(&Resources::create_discovery_defaults());
    let sidecar_bytes =
        spec.sidecar.resources.resolve_memory_limit(&Resources::create_sidecar_defaults());
    let (limit, component) = (hub_bytes / HUB_BYTES_PER_WEIGHT, "hubs")
        .min((discovery_bytes / DISCOVERY_BYTES_PER_WEIGHT, "discovery"))
        .min((sidecar_bytes / SIDECAR_BYTES_PER_WEIGHT, "sidecar"));
    (limit.max(MIN_CAPACITY), component)
}

fn weigh_topic(settings: Option<&TopicSettings>, rights: Option<&Rights>) -> u64 {
    settings.map_or(0, |settings| 1 + weigh_json(&(settings, rights)))
}

fn weigh_channel(settings: &ChannelSettings, topic_rights: Option<&Rights>) -> u64 {
    let dead_letter = settings.dead_letter.as_ref();
    1 + weigh_json(settings) + dead_letter.map_or(0, |_| weigh_dead_letter_topic(topic_rights))
}

/// Both of its access lists are copies of the `consumers` of its channel's topic.
fn weigh_dead_letter_topic(topic_rights: Option<&Rights>) -> u64 {
    let consumers = topic_rights.and_then(|rights| rights.consumers.as_ref());
    1 + consumers.map_or(0, |consumers| weigh_json(&[consumers; 2]))
}

fn weigh_json(value: &impl Serialize) -> u64 {
    let json = serde_json::to_vec(value).expect("settings have only string keys");
    json.len() as u64 / JSON_BYTES_PER_WEIGHT
}
