//! Limits the numbers of topics and channels that each member declares.

use std::collections::HashMap;

use nsq_catalog::NameCounts;
use nsq_settings::{MemberQuota, QuotaExceeded, Quotas};

use crate::decisions::conditions::Reason;
use crate::decisions::name_owners::{NameOwners, Ownership};
use crate::decisions::outcome::Outcome;
use crate::decisions::resource_set::{ResourceSet, get_namespace};

/// The names of one kind that each namespace declares or retains.
pub(super) struct QuotaUsage {
    quotas: Quotas,
    field: &'static str,
    get_limit: fn(MemberQuota) -> Option<u32>,
    counts: HashMap<String, u32>,
}

impl QuotaUsage {
    /// Counts the Topics whose namespace owns their name already.
    pub fn count_topics(resources: &ResourceSet, owners: &NameOwners) -> Self {
        let claims = (resources.topics.iter())
            .map(|topic| (get_namespace(&**topic), owners.get_topic_ownership(topic.topic_name())));
        Self::count(claims, owners, "topics", |quota| quota.topics, |counts| counts.topics)
    }

    /// Counts the Channels whose namespace owns their name already.
    pub fn count_channels(resources: &ResourceSet, owners: &NameOwners) -> Self {
        let claims = resources.iter_channels().map(|(topic, channel)| {
            let ownership = owners.get_channel_ownership(topic, channel.resource.channel_name());
            (get_namespace(&*channel.resource), ownership)
        });
        Self::count(claims, owners, "channels", |quota| quota.channels, |counts| counts.channels)
    }

    /// Counts a name that is new to `namespace`, or fails at its quota. A name that it owns is
    /// never rejected, so lowering a quota removes nothing.
    pub fn charge(&mut self, namespace: &str, ownership: Ownership) -> Result<(), Outcome> {
        let limit = (self.get_limit)(self.quotas.get(namespace));
        let Some(limit) = limit.filter(|_| ownership != Ownership::Owned(namespace)) else {
            return Ok(());
        };
        let count = self.counts.entry(namespace.to_owned()).or_default();
        if *count >= limit {
            let error = QuotaExceeded { namespace: namespace.to_owned(), field: self.field, limit };
            return Err(Outcome::reject(Reason::QuotaExceeded, error.to_string()));
        }
        *count += 1;
        Ok(())
    }

    fn count<'a>(
        claims: impl Iterator<Item = (&'a str, Ownership<'a>)>,
        owners: &NameOwners,
        field: &'static str,
        get_limit: fn(MemberQuota) -> Option<u32>,
        get_count: fn(&NameCounts) -> u32,
    ) -> Self {
        let mut counts = HashMap::<_, u32>::new();
        for (namespace, _) in
            claims.filter(|(name, ownership)| *ownership == Ownership::Owned(name))
        {
            *counts.entry(namespace.to_owned()).or_default() += 1;
        }
        // The catalog also has the names that are retained without a resource.
        for (namespace, owned) in owners.owned_counts() {
            let count = counts.entry(namespace.clone()).or_default();
            *count = get_count(owned).max(*count);
        }
        Self { quotas: owners.cluster().resolve_quotas(), field, get_limit, counts }
    }
}
