//! A Topic or Channel that decodes whatever its settings are.

use std::borrow::Cow;
use std::ops::Deref;

use kube::Resource;
use kube::api::ObjectMeta;
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Value, json};

/// The fields of a spec that determine which topic or channel it declares.
const IDENTITY_FIELDS: [&str; 6] =
    ["cluster", "clusterNamespace", "topicName", "topic", "topicNamespace", "channelName"];

/// The metadata that nothing reads, and that a tenant can make large.
const UNUSED_METADATA: [&str; 5] =
    ["annotations", "finalizers", "labels", "managedFields", "ownerReferences"];

/// A Topic or Channel, and the error if its spec is undecodable, as after a rollback of the operator
/// alone. One such object would otherwise fail the list and the watch of every namespace.
#[derive(Clone, Debug)]
pub struct Decoded<K> {
    resource: K,
    error: Option<String>,
    spec_len: usize,
    has_conditions: bool,
}

impl<K> Decoded<K> {
    /// The reason that the spec is undecodable. It then has only its names, and default settings.
    pub fn decode_error(&self) -> Option<&str> {
        self.error.as_deref()
    }

    /// The length of the spec as JSON, or 0 if only its names are kept.
    pub fn spec_len(&self) -> usize {
        self.spec_len
    }

    /// Whether the operator has written its status.
    pub fn has_conditions(&self) -> bool {
        self.has_conditions
    }
}

impl<K: DeserializeOwned + Serialize> Decoded<K> {
    /// Keeps only the names of the spec, as if decoding it had failed with `error`.
    pub fn discard_settings(self, error: String) -> Self {
        let resource = decode_names(json!(self.resource)).unwrap_or(self.resource);
        Self { resource, error: Some(error), spec_len: 0, ..self }
    }
}

impl<'de, K: DeserializeOwned> Deserialize<'de> for Decoded<K> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let mut object = Value::Object(Deserialize::deserialize(input)?);
        if let Some(metadata) = object["metadata"].as_object_mut() {
            metadata.retain(|field, _| !UNUSED_METADATA.contains(&&**field));
        }
        let has_conditions = object["status"]["conditions"][0].is_object();
        let (resource, error, spec_len) = match decode_object(&object) {
            Ok(resource) => (resource, None, object["spec"].to_string().len()),
            // The error can quote a value of any length.
            Err(error) => {
                let error = Some(format!("{:.500}", error.to_string()));
                (decode_names(object).map_err(D::Error::custom)?, error, 0)
            }
        };
        Ok(Self { resource, error, spec_len, has_conditions })
    }
}

/// An undecodable status is dropped, and then written again.
fn decode_object<K: DeserializeOwned>(object: &Value) -> serde_json::Result<K> {
    K::deserialize(object).or_else(|_| {
        K::deserialize(json!({ "metadata": object["metadata"], "spec": object["spec"] }))
    })
}

/// Decodes `object` with only the [`IDENTITY_FIELDS`] of its spec.
fn decode_names<K: DeserializeOwned>(mut object: Value) -> serde_json::Result<K> {
    let mut spec = json!({ "cluster": "", "topic": "" });
    for field in IDENTITY_FIELDS {
        if let Some(name) = object["spec"][field].as_str() {
            spec[field] = name.into();
        }
    }
    object["spec"] = spec;
    decode_object(&object)
}

impl<K> Deref for Decoded<K> {
    type Target = K;

    fn deref(&self) -> &K {
        &self.resource
    }
}

impl<K: Resource<DynamicType = ()>> Resource for Decoded<K> {
    type DynamicType = ();
    type Scope = K::Scope;

    fn kind(kind: &()) -> Cow<'_, str> {
        K::kind(kind)
    }

    fn group(kind: &()) -> Cow<'_, str> {
        K::group(kind)
    }

    fn version(kind: &()) -> Cow<'_, str> {
        K::version(kind)
    }

    fn plural(kind: &()) -> Cow<'_, str> {
        K::plural(kind)
    }

    fn meta(&self) -> &ObjectMeta {
        self.resource.meta()
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        self.resource.meta_mut()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Topic;

    fn decode_topic(spec: Value, status: Value) -> Decoded<Topic> {
        let object = json!({ "metadata": { "name": "a" }, "spec": spec, "status": status });
        serde_json::from_value(object).unwrap()
    }

    #[test]
    fn undecodable_spec_keeps_its_names_and_status() {
        let spec = json!({ "cluster": "main", "topicName": "orders", "acks": "Quorum" });
        let topic = decode_topic(spec, json!({ "revision": 7 }));
        assert!(topic.decode_error().unwrap().contains("Quorum"));
        assert_eq!((&*topic.spec.cluster, topic.topic_name()), ("main", "orders"));
        assert_eq!(topic.status.as_ref().unwrap().sync.revision, Some(7));
        assert!(decode_topic(Value::Null, Value::Null).decode_error().is_some());
    }

    #[test]
    fn undecodable_status_is_dropped() {
        let topic = decode_topic(json!({ "cluster": "main" }), json!({ "revision": "seven" }));
        assert_eq!((topic.decode_error(), &topic.status), (None, &None));
    }
}
