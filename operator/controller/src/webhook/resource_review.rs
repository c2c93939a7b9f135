//! Serves the admission reviews of NsqClusters, Topics and Channels.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use kube::Api;
use kube::api::DynamicObject;
use kube::core::admission::{AdmissionRequest, AdmissionResponse, AdmissionReview};
use nsq_api::{Channel, Decoded, NsqCluster, Topic};
use nsq_settings::syntax::{NAMESPACE, RESOURCE_NAME};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Webhook;
use super::validation::{References, list_new_violations};

/// Denies a resource that has a new violation, and never changes one.
pub async fn handle_review(
    State(webhook): State<Arc<Webhook>>,
    Json(review): Json<AdmissionReview<DynamicObject>>,
) -> Json<AdmissionReview<DynamicObject>> {
    let request: AdmissionRequest<DynamicObject> = match review.try_into() {
        Ok(request) => request,
        Err(error) => return Json(AdmissionResponse::invalid(error).into_review()),
    };
    let (kind, object) = (&request.kind.kind, json!(request.object));
    let references = match kind.as_str() {
        "Topic" => {
            References { hub_count: fetch_hub_count(&webhook, &object).await, topic_name: None }
        }
        "Channel" => {
            References { hub_count: None, topic_name: fetch_topic_name(&webhook, &object).await }
        }
        _ => References::default(),
    };
    let old_object = request.old_object.as_ref().map(|object| json!(object));
    let violations = list_new_violations(kind, &object, old_object.as_ref(), &references);
    let response = AdmissionResponse::from(&request);
    Json(
        if violations.is_empty() { response } else { response.deny(violations.join("\n")) }
            .into_review(),
    )
}

/// Returns the number of hubs, unless the Topic `object` has no `homeHub` or no NsqCluster.
async fn fetch_hub_count(webhook: &Webhook, object: &Value) -> Option<i32> {
    let topic = Topic::deserialize(object).ok()?;
    let (hub, namespace, name) =
        (topic.spec.home_hub?, topic.cluster_namespace(), &topic.spec.cluster);
    let cached_count =
        webhook.clusters.get(Some(namespace), name).map(|cluster| cluster.spec.hubs.replicas);
    if cached_count.is_some_and(|count| hub < count) || !is_valid_reference(namespace, name) {
        return cached_count;
    }
    // The cache may lack a change that was applied together with the Topic.
    let cluster = Api::<NsqCluster>::namespaced(webhook.client.clone(), namespace).get(name).await;
    Some(cluster.ok()?.spec.hubs.replicas)
}

/// Returns the NSQ name of the topic, unless the Channel `object` has no `deadLetter` or no Topic.
async fn fetch_topic_name(webhook: &Webhook, object: &Value) -> Option<String> {
    let channel = Channel::deserialize(object).ok()?;
    channel.spec.settings.dead_letter.as_ref()?;
    let (namespace, name) = (channel.topic_namespace(), &channel.spec.topic);
    if let Some(topic) = webhook.topics.get(Some(namespace), name) {
        return Some(topic.topic_name().to_owned());
    }
    is_valid_reference(namespace, name).then_some(())?;
    let topic =
        Api::<Decoded<Topic>>::namespaced(webhook.client.clone(), namespace).get(name).await;
    Some(topic.ok()?.topic_name().to_owned())
}

/// Whether the names are safe in a request's path. The API server has not validated them yet.
fn is_valid_reference(namespace: &str, name: &str) -> bool {
    NAMESPACE.matches(namespace) && RESOURCE_NAME.matches(name)
}
