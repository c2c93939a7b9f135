//! An operator and a hub's catalog, connected as they are through discovery.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;
use nsq_api::config_map::Membership;
use nsq_api::names::ClusterId;
use nsq_api::{Channel, NsqCluster, SyncStatus, Topic};
use nsq_catalog::{Catalog, CatalogEntry, CatalogKey};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::Declarations;
use crate::decisions::desired_state::compute_desired_state;
use crate::decisions::name_owners::{NAMES_PER_REQUEST, NameOwners};
use crate::decisions::observed_state::ObservedState;
use crate::decisions::parse_yaml;
use crate::decisions::resource_set::{BoundChannel, ResourceSet, get_name, get_namespace};
use crate::decisions::resource_status::{compute_channel_status, compute_topic_status};

/// The cluster `messaging/main`, whose members are `payments`, `finance` and `shop`.
pub struct Fixture {
    pub cluster: NsqCluster,
    pub membership: Membership,
    pub catalog: Catalog,
    pub observed: ObservedState,
    pub is_hub_reachable: bool,
    pub now_ns: u64,
    /// By path. They are JSON, so that a spec can be undecodable.
    objects: BTreeMap<String, Value>,
}

impl Fixture {
    pub fn new() -> Self {
        let namespaces = ["messaging", "payments", "finance", "shop"].map(str::to_owned).into();
        let mut fixture = Self {
            cluster: parse_yaml("{metadata: {name: main, namespace: messaging}, spec: {}}"),
            membership: Membership { namespaces, ..Membership::default() },
            catalog: Catalog::default(),
            observed: ObservedState::example(),
            is_hub_reachable: true,
            now_ns: 1_800_000_000_000_000_000,
            objects: BTreeMap::new(),
        };
        let convergence = fixture.observed.convergence_mut();
        convergence.replicating_hubs = convergence.serving_hubs.clone();
        fixture
    }

    /// Creates or updates the resource at `path`, such as `Topic/shop/orders`, and reconciles.
    pub fn apply(&mut self, path: &str, spec_yaml: &str) {
        self.store_object(path, spec_yaml);
        self.reconcile();
    }

    /// Like [`Self::apply`], without a reconcile.
    pub fn store_object(&mut self, path: &str, spec_yaml: &str) {
        let [kind, namespace, name] = Vec::from_iter(path.split('/')).try_into().unwrap();
        let mut spec: Value = parse_yaml(&format!("{{{spec_yaml}}}"));
        if kind == "Topic" && spec["cluster"].is_null() {
            (spec["cluster"], spec["clusterNamespace"]) = (json!("main"), json!("messaging"));
        }
        if let Some(object) = self.objects.get_mut(path) {
            let generation = object["metadata"]["generation"].as_i64().unwrap() + 1;
            (object["spec"], object["metadata"]["generation"]) = (spec, json!(generation));
            return;
        }
        let time = Timestamp::from_nanosecond(self.now_ns.into()).unwrap().to_string();
        let metadata = json!({ "name": name, "namespace": namespace, "generation": 1, "creationTimestamp": time });
        self.objects.insert(path.to_owned(), json!({ "metadata": metadata, "spec": spec }));
    }

    /// Deletes the resource at `path`, and reconciles.
    pub fn delete(&mut self, path: &str) {
        self.objects.remove(path);
        self.reconcile();
    }

    /// Computes a revision, applies it to the catalog if the hub is reachable, and writes statuses.
    pub fn reconcile(&mut self) {
        self.now_ns += 1_000_000_000;
        let (topics, channels) = (self.list_objects("Topic"), self.list_objects("Channel"));
        let resources =
            ResourceSet::select(&ClusterId::from_cluster(&self.cluster), &topics, &channels);
        let stored = self.observed.desired_state.take();
        let mut owners =
            NameOwners::new(&self.cluster, &self.membership, stored.as_ref(), &resources);
        if self.is_hub_reachable {
            let keys = owners.list_unknown_names(&resources).into_iter().take(NAMES_PER_REQUEST);
            let records =
                keys.map(|key| (key.clone(), self.catalog.get_name_record(&key))).collect();
            owners = owners.with_records(records, self.catalog.count_owned_names());
        }
        let mut declarations = Declarations::compile(&resources, &owners, self.now_ns);
        let convergence = self.observed.convergence();
        let state = compute_desired_state(
            &self.cluster,
            &mut declarations,
            stored.as_ref(),
            convergence,
            self.now_ns,
        );
        if self.is_hub_reachable {
            self.catalog.apply_desired_state(&state);
            self.observed.convergence_mut().applied_revision = state.revision;
        }
        (self.observed.desired_state, self.observed.outcomes) =
            (Some(state), declarations.outcomes);

        let now = Timestamp::UNIX_EPOCH;
        for topic in &topics {
            let cluster = (topic.spec.cluster == "main").then_some(&self.observed);
            self.set_status::<Topic>(topic, &compute_topic_status(topic, cluster, now));
        }
        for resource in channels {
            let topic = topics.iter().find(|topic| {
                (get_namespace(&***topic), get_name(&***topic))
                    == (resource.topic_namespace(), &*resource.spec.topic)
            });
            let channel = BoundChannel { resource, topic: topic.cloned() };
            let cluster = channel
                .find_topic_key()
                .filter(|key| key.cluster == "main")
                .map(|_| &self.observed);
            self.set_status::<Channel>(
                &channel.resource,
                &compute_channel_status(&channel, cluster, now),
            );
        }
    }

    /// Returns the status of the resource at `path`.
    pub fn get_status<T: DeserializeOwned>(&self, path: &str) -> T {
        serde_json::from_value(self.objects[path]["status"].clone()).unwrap()
    }

    /// Asserts that `Reason: message` of the resource at `path` starts with `expected`.
    #[track_caller]
    pub fn assert_ready(&self, path: &str, expected: &str) {
        let condition = self.get_status::<SyncStatus>(path).conditions.remove(0);
        let actual = format!("{}: {}", condition.reason, condition.message);
        assert!(actual.starts_with(expected), "{path} has {actual}");
    }

    /// Returns the catalog's entry of `name`, which is `topic` or `topic/channel`.
    pub fn get_entry(&self, name: &str) -> CatalogEntry {
        self.catalog.get(&parse_key(name)).cloned().unwrap_or_default()
    }

    /// Returns the catalog's owner of `name`.
    pub fn get_owner(&self, name: &str) -> Option<String> {
        Some(self.get_entry(name).rights()?.owner.clone())
    }

    fn list_objects<K: DeserializeOwned>(&self, kind: &str) -> Vec<Arc<K>> {
        let objects = self.objects.iter().filter(|(path, _)| path.starts_with(kind));
        objects.map(|(_, object)| serde_json::from_value(object.clone()).unwrap()).collect()
    }

    fn set_status<K: kube::Resource<DynamicType = ()>>(
        &mut self,
        resource: &K,
        status: &impl Serialize,
    ) {
        let path = format!("{}/{}/{}", K::kind(&()), get_namespace(resource), get_name(resource));
        self.objects.get_mut(&path).unwrap()["status"] = json!(status);
    }
}

/// Parses `topic` or `topic/channel`.
pub fn parse_key(name: &str) -> CatalogKey {
    let mut names = name.split('/');
    CatalogKey::new(names.next().unwrap(), names.next())
}
