//! Writes a cluster's desired state and membership to the ConfigMap that discovery watches.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::Context;
use kube::api::ListParams;
use kube::runtime::watcher::Event;
use kube::{Api, Client};
use nsq_api::config_map::Membership;
use nsq_api::names::ClusterId;
use nsq_api::{Channel, Decoded};
use nsq_catalog::DesiredState;

use super::name_client::NameClient;
use super::objects::ObjectWriter;
use super::state_store::StateStore;
use crate::api_error::convert_api_error;
use crate::decisions::declarations::Declarations;
use crate::decisions::desired_state::{compute_desired_state, find_removals};
use crate::decisions::name_owners::NameOwners;
use crate::decisions::observed_state::ObservedState;
use crate::decisions::resource_set::{ResourceSet, TopicKey, get_name, get_namespace};
use crate::resource_budget::{BudgetedKind, RESOURCES_PER_PAGE, ResourceBudget};

/// The inputs of one update of a cluster's ConfigMap.
pub struct ConfigMapReconciler<'a> {
    pub client: &'a Client,
    pub writer: &'a ObjectWriter<'a>,
    pub membership: &'a Membership,
    pub resources: &'a ResourceSet,
    /// `None` while no discovery pod is ready.
    pub name_client: Option<NameClient>,
    /// The last revision that this process has computed from its caches alone.
    pub cached_revision: &'a AtomicU64,
}

impl ConfigMapReconciler<'_> {
    /// Updates the ConfigMap, and records the outcomes and the new desired state in `observed`.
    pub async fn reconcile(&self, observed: &mut ObservedState) -> anyhow::Result<()> {
        let cluster = self.writer.cluster();
        let id = ClusterId::from_cluster(cluster);
        let store = StateStore::read(self.client, self.writer).await?;
        let stored = store.stored();

        let now_ns = SystemTime::now().duration_since(UNIX_EPOCH)?.as_nanos().try_into()?;
        let mut declarations = self.compile(self.resources, stored, now_ns).await;
        let is_cached = match stored {
            Some(stored) => self.are_removals_certain(stored, &declarations).await?,
            None => false,
        };
        if !is_cached {
            let (topics, channels) = tokio::try_join!(
                list_uncached(Api::all(self.client.clone())),
                list_uncached(Api::all(self.client.clone()))
            )
            .context("cannot list the Topics and Channels")?;
            let resources = ResourceSet::select(&id, &topics, &channels);
            declarations = self.compile(&resources, stored, now_ns).await;
        }
        let convergence = observed.convergence();
        let desired_state =
            compute_desired_state(cluster, &mut declarations, stored, convergence, now_ns);
        observed.outcomes = declarations.outcomes;

        store.write(&desired_state, self.membership).await?;
        let cached_revision = if is_cached { desired_state.revision } else { 0 };
        self.cached_revision.store(cached_revision, Ordering::Relaxed);
        observed.desired_state = Some(desired_state);
        Ok(())
    }

    async fn compile(
        &self,
        resources: &ResourceSet,
        stored: Option<&DesiredState>,
        now_ns: u64,
    ) -> Declarations {
        let mut owners = NameOwners::new(self.writer.cluster(), self.membership, stored, resources);
        let keys = owners.list_unknown_names(resources);
        if let Some(client) = &self.name_client {
            let revision = stored.map_or(0, |state| state.revision);
            let resource_count = resources.topics.len() + resources.channels.len();
            let (records, counts) = client.fetch_records(revision, &keys, resource_count).await;
            owners = owners.with_records(records, counts);
        }
        Declarations::compile(resources, &owners, now_ns)
    }

    /// Whether no removal from `stored` needs a list of all resources, which is slow, to confirm it.
    /// A removal can make hubs delete messages, but a cache that had a resource has seen its deletion.
    async fn are_removals_certain(
        &self,
        stored: &DesiredState,
        declarations: &Declarations,
    ) -> anyhow::Result<bool> {
        let removals = HashSet::<_>::from_iter(find_removals(&stored.topics, &declarations.topics));
        if self.cached_revision.load(Ordering::Relaxed) != stored.revision {
            return Ok(removals.is_empty());
        }
        // The exception is a Channel whose Topic is gone while its cached status is out of date.
        // Only its namespace is listed, so the cost that a tenant can cause is that of its own size.
        let mut unbound_names = HashMap::<_, HashSet<_>>::new();
        for channel in &self.resources.unbound_channels {
            if removals.contains(&Some(channel.channel_name())) {
                let names = unbound_names.entry(get_namespace(&**channel)).or_default();
                names.insert(get_name(&**channel));
            }
        }
        for (namespace, names) in unbound_names {
            let channels =
                list_uncached::<Channel>(Api::namespaced(self.client.clone(), namespace))
                    .await
                    .with_context(|| {
                        format!("cannot list the Channels of namespace {namespace}")
                    })?;
            let mut channels =
                channels.iter().filter(|channel| names.contains(get_name(&***channel)));
            if channels.any(|channel| TopicKey::from_channel_status(channel).is_some()) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

async fn list_uncached<K: BudgetedKind>(
    api: Api<Decoded<K>>,
) -> anyhow::Result<Vec<Arc<Decoded<K>>>> {
    let (mut items, mut params) = (Vec::new(), ListParams::default().limit(RESOURCES_PER_PAGE));
    let mut budget = ResourceBudget::from_memory_limit();
    loop {
        let page = api.list(&params).await.map_err(convert_api_error)?;
        let token = page.metadata.continue_.filter(|token| !token.is_empty());
        let events = page.items.into_iter().map(Event::InitApply);
        for event in events.chain(token.is_none().then_some(Event::InitDone)) {
            items.extend(budget.filter_event(event).into_iter().filter_map(|event| match event {
                Event::InitApply(item) => Some(Arc::new(item)),
                _ => None,
            }));
        }
        match token {
            Some(token) => params = params.continue_token(&token),
            None => return Ok(items),
        }
    }
}
