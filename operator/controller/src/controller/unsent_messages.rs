//! Reports each sidecar that exited with messages that no hub accepted, in Events and a metric.

use std::collections::HashSet;
use std::pin::pin;

use futures::StreamExt;
use k8s_openapi::api::core::v1::{ContainerStatus, ObjectReference, Pod};
use kube::api::{ObjectMeta, Patch, PatchParams, PostParams};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource, ResourceExt};
use nsq_api::cache::{WATCH_TIMEOUT_SECONDS, select_finished_pods};
use nsq_api::keys;
use nsq_api::names::BROKER_CONTAINER;
use serde::Deserialize;
use serde_json::json;

use super::{Context, RECONCILE_TIMEOUT};
use crate::api_error::convert_api_error;
use crate::metrics::METRICS;

/// Starts a line of the broker's termination message, and is followed by the count.
const COUNT_PREFIX: &str = "unsent messages: ";
/// Marks a reported pod for later leaders, since a pod can outlive its Events.
const REPORTED_ANNOTATION: &str = "kube-nsq.dev/unsent-messages";
const EVENT_REASON: &str = "UnsentMessages";

#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = Pod)]
struct FinishedPod {
    metadata: ObjectMeta,
    status: FinishedPodStatus,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct FinishedPodStatus {
    #[serde(default)]
    init_container_statuses: Vec<ContainerStatus>,
}

/// Watches finished pods, and reports each one once. Deleted pods are covered too, because the
/// kubelet sets a terminal phase before it removes the object.
pub async fn run_report_loop(context: &Context) {
    let api = Api::<FinishedPod>::all(context.client.clone());
    let config = select_finished_pods(keys::CLUSTER_LABEL).timeout(WATCH_TIMEOUT_SECONDS);
    let mut events = pin!(watcher::watcher(api, config).default_backoff());
    let mut reported_uids = HashSet::new();
    while let Some(event) = events.next().await {
        let (pod, is_deleted) = match event {
            Ok(Event::Apply(pod) | Event::InitApply(pod)) => (pod, false),
            Ok(Event::Delete(pod)) => (pod, true),
            Ok(Event::Init | Event::InitDone) => continue,
            Err(error) => {
                tracing::warn!(%error, "the watch of finished pods failed; retrying");
                continue;
            }
        };
        if let Some(count) = pod.get_unsent_count()
            && !pod.annotations().contains_key(REPORTED_ANNOTATION)
            && reported_uids.insert(pod.uid())
            && tokio::time::timeout(RECONCILE_TIMEOUT, report_pod(context, &pod, count))
                .await
                .is_err()
        {
            tracing::warn!(pod = pod.name_any(), "timed out reporting {count} unsent messages");
        }
        if is_deleted {
            reported_uids.remove(&pod.uid());
        }
    }
}

async fn report_pod(context: &Context, pod: &FinishedPod, count: u64) {
    let (namespace, name) = (pod.namespace().unwrap_or_default(), pod.name_any());
    let note = format!(
        "the sidecar of pod {namespace}/{name} exited with up to {count} messages that no hub accepted"
    );
    tracing::warn!("{note}");
    // The NsqCluster gets an Event too, since the pod and its namespace may be gone.
    for target in [Some(pod.object_ref(&())), find_cluster(context, pod)].into_iter().flatten() {
        let api = Api::namespaced(
            context.client.clone(),
            target.namespace.as_ref().unwrap_or(&namespace),
        );
        let mut event = context.status_writer.build_event(EVENT_REASON, &note, true);
        // A fixed name lets only one of two overlapping leaders count the pod.
        let kind = target.kind.as_deref().unwrap_or_default().to_lowercase();
        let event_name = format!("unsent-messages-{kind}-{}", pod.uid().unwrap_or_default());
        event.metadata = ObjectMeta { name: Some(event_name), ..ObjectMeta::default() };
        event.regarding = Some(target);
        match api.create(&PostParams::default(), &event).await {
            Ok(_) => {}
            Err(kube::Error::Api(status)) if status.is_already_exists() => return,
            Err(error) => {
                tracing::warn!(error = %convert_api_error(error), name, "cannot create an Event")
            }
        }
    }
    METRICS.record_unsent_messages(&namespace, count);

    let annotations = json!({ REPORTED_ANNOTATION: count.to_string() });
    let patch = json!({ "metadata": { "uid": pod.uid(), "annotations": annotations } });
    let api = Api::<Pod>::namespaced(context.client.clone(), &namespace);
    match api.patch(&name, &PatchParams::default(), &Patch::Merge(patch)).await {
        Ok(_) => {}
        Err(kube::Error::Api(status)) if status.is_not_found() => {}
        Err(error) => {
            tracing::warn!(error = %convert_api_error(error), name, "cannot annotate the pod")
        }
    }
}

/// Returns the NsqCluster that the pod's labels name, if the pod's namespace is a member of it.
fn find_cluster(context: &Context, pod: &FinishedPod) -> Option<ObjectReference> {
    let get_label = |key| pod.labels().get(key).map(String::as_str);
    let cluster = context
        .clusters
        .get(get_label(keys::CLUSTER_NAMESPACE_LABEL), get_label(keys::CLUSTER_LABEL)?)?;
    let namespace = context.namespaces.get(None, &pod.namespace()?)?;
    cluster.is_member_namespace(&namespace).then(|| cluster.object_ref(&()))
}

impl FinishedPod {
    /// Parses the termination message of the sidecar's last run. Returns `None` for a count of 0.
    fn get_unsent_count(&self) -> Option<u64> {
        let sidecar = self
            .status
            .init_container_statuses
            .iter()
            .find(|status| status.name == BROKER_CONTAINER)?;
        let last_run = [&sidecar.state, &sidecar.last_state]
            .into_iter()
            .filter_map(|state| state.as_ref()?.terminated.as_ref())
            // The kubelet's placeholder for a container that it no longer finds.
            .find(|run| run.reason.as_deref() != Some("ContainerStatusUnknown"))?;
        let mut lines = last_run.message.as_ref()?.lines();
        let text = lines.find_map(|line| line.strip_prefix(COUNT_PREFIX))?;
        let digits = text.split(|character: char| !character.is_ascii_digit()).next()?;
        digits.parse().ok().filter(|count| *count > 0)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn build_state(reason: &str, message: &str) -> Value {
        json!({ "terminated": { "exitCode": 3, "reason": reason, "message": message } })
    }

    fn parse_count(state: Value, last_state: Value) -> Option<u64> {
        let sidecar = json!({ "name": BROKER_CONTAINER, "state": state, "lastState": last_state });
        let pod = json!({ "metadata": {}, "status": { "initContainerStatuses": [sidecar] } });
        serde_json::from_value::<FinishedPod>(pod).unwrap().get_unsent_count()
    }

    #[test]
    fn count_is_parsed_from_the_termination_message() {
        for (message, expected) in [
            ("unsent messages: 20", Some(20)),
            ("unsent messages: 20; no hub is reachable\n", Some(20)),
            ("unsent messages: 0", None),
            ("unsent messages: many", None),
            ("ERROR cannot open /data", None),
            ("", None),
        ] {
            assert_eq!(parse_count(build_state("Error", message), json!({})), expected);
        }
    }

    #[test]
    fn only_the_last_run_counts() {
        let count_after = |state| parse_count(state, build_state("Error", "unsent messages: 7"));
        assert_eq!(count_after(build_state("Completed", "")), None);
        assert_eq!(count_after(build_state("ContainerStatusUnknown", "")), Some(7));
        assert_eq!(count_after(json!({ "waiting": {} })), Some(7));
    }
}
