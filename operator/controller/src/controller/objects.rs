//! Caches the Kubernetes objects that the operator manages, and deletes the orphaned ones.

mod writer;

use std::collections::HashMap;

use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use k8s_openapi::api::core::v1::{ConfigMap, Secret, Service, ServiceAccount};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::rbac::v1::{Role, RoleBinding};
use kube::api::{ApiResource, DeleteParams, DynamicObject, Preconditions};
use kube::runtime::watcher;
use kube::{Api, Client, Resource, ResourceExt};
use nsq_api::cache::Cache;
use nsq_api::names::{ClusterId, Component, FIELD_MANAGER, MANAGED_BY_LABEL};

pub use self::writer::{AppliedDigests, ObjectHandle, ObjectWriter};
use crate::api_error::convert_api_error;

/// A cache of the operator's objects for each kind that it manages.
pub struct ObjectCaches {
    client: Client,
    caches: HashMap<ApiResource, Cache<DynamicObject>>,
}

/// Identifies an object, and the component that it belongs to.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ObjectKey {
    kind: ApiResource,
    namespace: String,
    name: String,
    component: Component,
}

impl ObjectKey {
    /// Creates the key of an object of kind `K`.
    pub fn new<K: Resource<DynamicType = ()>>(
        namespace: &str,
        name: String,
        component: Component,
    ) -> Self {
        Self { kind: get_api_resource::<K>(), namespace: namespace.to_owned(), name, component }
    }

    /// The object's namespace.
    pub fn namespace(&self) -> &str {
        &self.namespace
    }
}

impl std::fmt::Display for ObjectKey {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{} {}/{}", self.kind.kind, self.namespace, self.name)
    }
}

fn get_api_resource<K: Resource<DynamicType = ()>>() -> ApiResource {
    ApiResource::erase::<K>(&())
}

impl ObjectCaches {
    /// Starts watching the operator's objects in all namespaces.
    pub fn watch(
        client: &Client,
        on_change: impl Fn(Option<&DynamicObject>) + Clone + Send + 'static,
    ) -> Self {
        let kinds = [
            get_api_resource::<ConfigMap>(),
            get_api_resource::<Deployment>(),
            get_api_resource::<NetworkPolicy>(),
            get_api_resource::<PodDisruptionBudget>(),
            get_api_resource::<Role>(),
            get_api_resource::<RoleBinding>(),
            get_api_resource::<Secret>(),
            get_api_resource::<Service>(),
            get_api_resource::<ServiceAccount>(),
            get_api_resource::<StatefulSet>(),
        ];
        let config =
            watcher::Config::default().labels(&format!("{MANAGED_BY_LABEL}={FIELD_MANAGER}"));
        let caches = kinds.map(|kind| {
            let api = Api::all_with(client.clone(), &kind);
            (kind.clone(), Cache::watch_kind(api, kind, config.clone(), on_change.clone()))
        });
        Self { client: client.clone(), caches: caches.into() }
    }

    /// Waits until every initial list has completed.
    pub async fn wait_until_synced(&self) {
        for cache in self.caches.values() {
            cache.wait_until_synced().await;
        }
    }

    /// Deletes each object outside its cluster's namespace for which `is_orphaned(cluster,
    /// namespace)` is true. Kubernetes garbage-collects the others through their owner references.
    pub async fn delete_orphans(
        &self,
        is_orphaned: impl Fn(&ClusterId, &str) -> bool,
    ) -> anyhow::Result<()> {
        for kind in [
            get_api_resource::<NetworkPolicy>(),
            get_api_resource::<Secret>(),
            get_api_resource::<Service>(),
            get_api_resource::<RoleBinding>(),
            get_api_resource::<Role>(),
        ] {
            for object in self.caches[&kind].store().state() {
                let namespace = object.namespace().unwrap_or_default();
                if let Some(owner) = ClusterId::from_owner_labels(&*object)
                    && owner.namespace != namespace
                    && is_orphaned(&owner, &namespace)
                {
                    self.delete_object(&kind, &object, &owner).await?;
                }
            }
        }
        Ok(())
    }

    async fn delete_object(
        &self,
        kind: &ApiResource,
        object: &DynamicObject,
        owner: &ClusterId,
    ) -> anyhow::Result<()> {
        let (namespace, name) = (object.namespace().unwrap_or_default(), object.name_any());
        let preconditions = Preconditions { uid: object.uid(), resource_version: None };
        let params = DeleteParams::default().preconditions(preconditions);
        let description = format!("{} {namespace}/{name}", kind.kind);
        match self.create_api(kind, &namespace).delete(&name, &params).await {
            Ok(_) => tracing::info!(cluster = %owner, "deleted {description}"),
            Err(kube::Error::Api(status)) if status.is_not_found() => {}
            Err(error) => {
                return Err(
                    convert_api_error(error).context(format!("cannot delete {description}"))
                );
            }
        }
        Ok(())
    }

    fn create_api(&self, kind: &ApiResource, namespace: &str) -> Api<DynamicObject> {
        Api::namespaced_with(self.client.clone(), namespace, kind)
    }
}
