//! Reads, applies and deletes the objects of one cluster.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use anyhow::{Context, ensure};
use kube::api::{DynamicObject, Patch, PatchParams, PostParams};
use kube::{Resource, ResourceExt};
use nsq_api::NsqCluster;
use nsq_api::names::{ClusterId, FIELD_MANAGER, MANAGED_BY_LABEL};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{ObjectCaches, ObjectKey, get_api_resource};
use crate::api_error::convert_api_error;

/// For each object, a digest of the last applied manifest and of the resulting object. While both
/// are unchanged, the apply is skipped. Comparing fields instead would require knowing all of the
/// API server's defaults and normalizations.
#[derive(Default)]
pub struct AppliedDigests(Mutex<HashMap<ObjectKey, u64>>);

/// Reads and applies the objects of one cluster.
pub struct ObjectWriter<'a> {
    objects: &'a ObjectCaches,
    cluster: &'a NsqCluster,
    applied_digests: &'a AppliedDigests,
}

/// An object as it was read. Applying it fails with a conflict if it has changed since.
pub struct ObjectHandle<'a> {
    writer: &'a ObjectWriter<'a>,
    key: ObjectKey,
    existing: Option<Arc<DynamicObject>>,
}

impl<'a> ObjectWriter<'a> {
    /// Creates a writer for the objects of `cluster`.
    pub fn new(
        objects: &'a ObjectCaches,
        cluster: &'a NsqCluster,
        applied_digests: &'a AppliedDigests,
    ) -> Self {
        Self { objects, cluster, applied_digests }
    }

    /// The cluster that owns the objects.
    pub fn cluster(&self) -> &'a NsqCluster {
        self.cluster
    }

    /// Reads an object from the cache, or from the API server on a miss. Fails if it exists and
    /// this cluster does not own it.
    pub async fn read_object(&'a self, key: ObjectKey) -> anyhow::Result<ObjectHandle<'a>> {
        let cached = self.objects.caches[&key.kind].get(Some(&key.namespace), &key.name);
        self.create_handle(key, cached).await
    }

    /// Like [`Self::read_object`], but always from the API server.
    pub async fn read_uncached(&'a self, key: ObjectKey) -> anyhow::Result<ObjectHandle<'a>> {
        self.create_handle(key, None).await
    }

    /// Reads the object from the API server if `existing` is `None`.
    async fn create_handle(
        &'a self,
        key: ObjectKey,
        mut existing: Option<Arc<DynamicObject>>,
    ) -> anyhow::Result<ObjectHandle<'a>> {
        let ObjectKey { kind, namespace, name, .. } = &key;
        if existing.is_none() {
            let api = self.objects.create_api(kind, namespace);
            let uncached = api.get_opt(name).await.map_err(convert_api_error);
            existing = uncached.with_context(|| format!("cannot read {key}"))?.map(Arc::new);
        }
        if let Some(object) = &existing {
            ensure!(
                is_owned_by(object, self.cluster),
                "{key} exists and is not owned by this NsqCluster; delete it, or use another name \
                 for the NsqCluster"
            );
        }
        Ok(ObjectHandle { writer: self, key, existing })
    }

    /// Reads and applies an object, and returns the result.
    pub async fn apply(
        &'a self,
        (key, body): (ObjectKey, Value),
    ) -> anyhow::Result<Arc<DynamicObject>> {
        self.read_object(key).await?.apply(body).await
    }

    /// Deletes this cluster's objects of kind `K`, except those with `desired_keys`.
    pub async fn delete_obsolete<K: Resource<DynamicType = ()>>(
        &self,
        desired_keys: &[ObjectKey],
    ) -> anyhow::Result<()> {
        let (kind, id) = (get_api_resource::<K>(), ClusterId::from_cluster(self.cluster));
        let obsolete = self.objects.caches[&kind].store().state_filter(|object| {
            let is_desired = |key: &ObjectKey| {
                object.metadata.namespace.as_ref() == Some(&key.namespace)
                    && object.metadata.name.as_ref() == Some(&key.name)
            };
            ClusterId::from_owner_labels(object).as_ref() == Some(&id)
                && !desired_keys.iter().any(is_desired)
        });
        for object in obsolete {
            self.objects.delete_object(&kind, &object, &id).await?;
        }
        Ok(())
    }
}

impl ObjectHandle<'_> {
    /// The object as it was read, or `None` if it did not exist.
    pub fn existing(&self) -> Option<&DynamicObject> {
        self.existing.as_deref()
    }

    /// Returns the field of the existing object at the JSON `pointer`.
    pub fn get_field(&self, pointer: &str) -> Option<&Value> {
        self.existing.as_ref()?.data.pointer(pointer)
    }

    /// Creates the object from `body`. Unlike an apply, it never changes one that exists by now.
    pub async fn create(self, body: Value) -> anyhow::Result<()> {
        let (key, object) = (&self.key, serde_json::from_value(self.add_metadata(body))?);
        let api = self.writer.objects.create_api(&key.kind, &key.namespace);
        let params = PostParams { field_manager: Some(FIELD_MANAGER.to_owned()), dry_run: false };
        match api.create(&params, &object).await {
            Ok(_) => tracing::info!("created {key}"),
            Err(kube::Error::Api(status)) if status.is_already_exists() => {}
            Err(error) => {
                return Err(convert_api_error(error).context(format!("cannot create {key}")));
            }
        }
        Ok(())
    }

    /// Applies `body` server-side, and returns the result.
    pub async fn apply(self, body: Value) -> anyhow::Result<Arc<DynamicObject>> {
        let body = self.add_metadata(body);
        let Self { writer: ObjectWriter { objects, cluster, applied_digests }, key, existing } =
            self;
        let id = ClusterId::from_cluster(cluster);
        if let Some(existing) = &existing
            && applied_digests.0.lock().get(&key) == Some(&compute_digest(&body, existing))
        {
            return Ok(existing.clone());
        }

        let resource_version = existing.and_then(|existing| existing.resource_version());
        let mut patch = body.clone();
        patch["metadata"]["resourceVersion"] = json!(resource_version);
        let api = objects.create_api(&key.kind, &key.namespace);
        let result = api
            .patch(&key.name, &PatchParams::apply(FIELD_MANAGER).force(), &Patch::Apply(patch))
            .await;
        let result =
            result.map_err(convert_api_error).with_context(|| format!("cannot apply {key}"))?;
        if result.resource_version() != resource_version {
            tracing::info!(cluster = %id, "applied {key}");
        }
        applied_digests.0.lock().insert(key, compute_digest(&body, &result));
        Ok(Arc::new(result))
    }

    /// Adds the kind, name, labels and owner reference to `body`.
    fn add_metadata(&self, mut body: Value) -> Value {
        let (key, cluster) = (&self.key, self.writer.cluster);
        let id = ClusterId::from_cluster(cluster);
        body["apiVersion"] = json!(key.kind.api_version);
        body["kind"] = json!(key.kind.kind);
        body["metadata"]["name"] = json!(key.name);
        body["metadata"]["labels"] = id.build_labels(key.component);
        if key.namespace == id.namespace {
            body["metadata"]["ownerReferences"] = json!([cluster.controller_owner_ref(&())]);
        }
        body
    }
}

/// An object without owner labels counts as owned if the operator created it.
fn is_owned_by(object: &DynamicObject, cluster: &NsqCluster) -> bool {
    if let Some(owner) = ClusterId::from_owner_labels(object) {
        return owner == ClusterId::from_cluster(cluster);
    }
    let field_managers = object.managed_fields().iter().filter_map(|entry| entry.manager.as_ref());
    field_managers.chain(object.labels().get(MANAGED_BY_LABEL)).any(|name| name == FIELD_MANAGER)
}

fn compute_digest(desired: &Value, object: &DynamicObject) -> u64 {
    let mut hasher = DefaultHasher::new();
    let owner_uids: Vec<_> = object.owner_references().iter().map(|owner| &owner.uid).collect();
    (desired, object.labels(), object.annotations(), owner_uids).hash(&mut hasher);
    let fields = object.data.as_object().into_iter().flatten();
    fields.filter(|(name, _)| *name != "status").for_each(|field| field.hash(&mut hasher));
    hasher.finish()
}
