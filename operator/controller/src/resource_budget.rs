//! Bounds the memory of the cached Topics and Channels, which any namespace can create.
//!
//! A resource that is missing from a cache counts as deleted. So one that the operator has handled is
//! never dropped: it loses its settings, and keeps those that were last declared.

#[cfg(test)]
mod tests;

use std::collections::HashMap;

use kube::runtime::watcher::{self, Event};
use kube::{Api, Client};
use nsq_api::Decoded;
use nsq_api::cache::{Cache, Watchable};
use serde::Serialize;

use crate::decisions::outcome::BUDGET_EXCEEDED_MESSAGE;
use crate::decisions::resource_set::{get_name, get_namespace};

/// A page of a list is buffered completely, and an object can have 1.5 MB.
pub const RESOURCES_PER_PAGE: u32 = 50;
/// The memory limit divided by this is the budget of each kind.
const MEMORY_DIVISOR: usize = 4;
/// The estimated memory of a resource, and of each byte of its spec as JSON.
const BYTES_PER_RESOURCE: usize = 3 << 10;
const BYTES_PER_SPEC_BYTE: usize = 4;

/// A Topic or a Channel.
pub trait BudgetedKind: Watchable<DynamicType = ()> + Serialize {}

impl<K: Watchable<DynamicType = ()> + Serialize> BudgetedKind for K {}

/// The estimated memory of the resources of one kind.
#[derive(Default)]
struct Usage {
    limit_bytes: usize,
    total_bytes: usize,
    namespaces: HashMap<String, NamespaceUsage>,
}

/// Limits the events of a watch or a list to the resources that fit in memory.
pub struct ResourceBudget<K> {
    usage: Usage,
    /// The new resources of a list in progress, which get what the others leave at its end.
    deferred: Vec<Decoded<K>>,
    deferred_usage: Usage,
}

#[derive(Default)]
struct NamespaceUsage {
    bytes: usize,
    bytes_by_name: HashMap<String, usize>,
    has_warned: bool,
}

/// Watches the resources of a kind in all namespaces, within its budget.
pub fn watch_resources<K: BudgetedKind>(
    client: &Client,
    on_change: impl Fn(Option<&Decoded<K>>) + Send + 'static,
) -> Cache<Decoded<K>> {
    let config = watcher::Config::default().page_size(RESOURCES_PER_PAGE);
    let mut budget = ResourceBudget::from_memory_limit();
    let filter = move |event| budget.filter_event(event);
    Cache::watch_filtered(Api::all(client.clone()), (), config, filter, on_change)
}

impl<K: BudgetedKind> ResourceBudget<K> {
    /// Creates an unused budget from the process's memory limit.
    pub fn from_memory_limit() -> Self {
        let memory_limit = nsq_memory::read_host_memory_limit();
        Self::new(memory_limit.map_or(usize::MAX, |bytes| bytes as usize) / MEMORY_DIVISOR)
    }

    fn new(limit_bytes: usize) -> Self {
        let create_usage = || Usage { limit_bytes, ..Usage::default() };
        Self { usage: create_usage(), deferred: Vec::new(), deferred_usage: create_usage() }
    }

    /// Returns the events that a cache stores in place of `event`.
    pub fn filter_event(&mut self, event: Event<Decoded<K>>) -> Vec<Event<Decoded<K>>> {
        match event {
            Event::Init => {
                *self = Self::new(self.usage.limit_bytes);
                vec![Event::Init]
            }
            Event::InitApply(resource) if !resource.has_conditions() => {
                self.deferred.extend(self.deferred_usage.admit_resource(resource));
                Vec::new()
            }
            Event::InitApply(resource) => {
                Vec::from_iter(self.usage.admit_resource(resource).map(Event::InitApply))
            }
            Event::InitDone => {
                self.deferred_usage.namespaces = HashMap::new();
                let deferred = std::mem::take(&mut self.deferred).into_iter();
                let admitted = deferred.filter_map(|resource| self.usage.admit_resource(resource));
                admitted.map(Event::InitApply).chain([Event::InitDone]).collect()
            }
            Event::Apply(resource) => {
                Vec::from_iter(self.usage.admit_resource(resource).map(Event::Apply))
            }
            Event::Delete(resource) => {
                self.usage.release_resource(&resource);
                vec![Event::Delete(resource)]
            }
        }
    }
}

impl Usage {
    /// Charges `resource` to its namespace, which may use four fifths of what the others leave.
    /// Beyond that, it returns `None` for a new one.
    fn admit_resource<K: BudgetedKind>(&mut self, mut resource: Decoded<K>) -> Option<Decoded<K>> {
        let estimate_bytes =
            |resource: &Decoded<K>| BYTES_PER_RESOURCE + BYTES_PER_SPEC_BYTE * resource.spec_len();
        let previous_bytes = self.release_resource(&resource);
        let namespace = get_namespace(&resource).to_owned();
        let usage = self.namespaces.entry(namespace.clone()).or_default();
        let available_bytes = self.limit_bytes.saturating_sub(self.total_bytes - usage.bytes);
        let allowed_bytes = (available_bytes - available_bytes / 5).saturating_sub(usage.bytes);
        if estimate_bytes(&resource) > allowed_bytes.max(previous_bytes.unwrap_or(0)) {
            if !std::mem::replace(&mut usage.has_warned, true) {
                let name = get_name(&resource);
                tracing::warn!(
                    namespace,
                    name,
                    "ignoring a {}: {BUDGET_EXCEEDED_MESSAGE}",
                    K::kind(&())
                );
            }
            let is_new = previous_bytes.is_none() && !resource.has_conditions();
            if is_new && allowed_bytes < BYTES_PER_RESOURCE {
                return None;
            }
            resource = resource.discard_settings(BUDGET_EXCEEDED_MESSAGE.to_owned());
        }
        let bytes = estimate_bytes(&resource);
        usage.bytes_by_name.insert(get_name(&resource).to_owned(), bytes);
        usage.bytes += bytes;
        self.total_bytes += bytes;
        Some(resource)
    }

    /// Removes the charge of `resource`, and returns it.
    fn release_resource<K: BudgetedKind>(&mut self, resource: &Decoded<K>) -> Option<usize> {
        let usage = self.namespaces.get_mut(get_namespace(resource))?;
        let bytes = usage.bytes_by_name.remove(get_name(resource))?;
        usage.bytes -= bytes;
        self.total_bytes -= bytes;
        if usage.bytes == 0 {
            self.namespaces.remove(get_namespace(resource));
        }
        Some(bytes)
    }
}
