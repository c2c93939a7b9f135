//! Creates a Kubernetes Event for each administrative action and each finding, in the namespace of
//! its target's owner.

mod event;
mod findings;
mod resource_index;

use std::collections::BTreeMap;
use std::time::Duration;

use axum::Router;
use k8s_openapi::api::events::v1::Event;
use kube::api::PostParams;
use kube::{Api, Client};
use nsq_api::names::ClusterId;
use nsq_peer::{AdminInterface, AuditRecord};
use tokio::sync::mpsc;
use tokio::time::sleep;

use self::event::build_event;
pub use self::findings::run_finding_event_loop;
use self::resource_index::{ResourceIndex, Target};
use crate::registry::BrokerRegistry;

/// A hub sends up to 1,024 records when a link opens.
const MAX_QUEUED_RECORDS: usize = 4096;

/// Together, these outlast a restart of the API server.
const RETRY_DELAY: Duration = Duration::from_secs(5);
const MAX_ATTEMPT_COUNT: usize = 60;

/// A record, and the name of the pod that executed the request.
type PodRecord = (String, AuditRecord);

/// Queues records for [`run_event_loop`].
#[derive(Clone)]
pub struct EventSender {
    records: mpsc::Sender<PodRecord>,
    local_name: String,
}

impl EventSender {
    /// Creates the queue of the discovery pod `local_name`.
    pub fn create_queue(local_name: String) -> (Self, mpsc::Receiver<PodRecord>) {
        let (records, receiver) = mpsc::channel(MAX_QUEUED_RECORDS);
        (Self { records, local_name }, receiver)
    }

    /// Queues the `record` of a request that the pod `pod_name` executed.
    pub fn send_record(&self, pod_name: &str, record: AuditRecord) {
        if let Err(error) = self.records.try_send((pod_name.to_owned(), record)) {
            tracing::warn!(%error, pod_name, "cannot queue an Event");
        }
    }

    /// Adds a layer to `routes` that queues their records.
    pub fn add_audit_layer(&self, routes: Router, interface: AdminInterface) -> Router {
        let sender = self.clone();
        nsq_lookup::add_audit_layer(routes, interface, move |record| {
            sender.send_record(&sender.local_name, record);
        })
    }
}

/// Creates the Events of the queued `records`, until the future is dropped.
pub async fn run_event_loop(
    client: &Client,
    id: &ClusterId,
    registry: &BrokerRegistry,
    mut records: mpsc::Receiver<PodRecord>,
) -> ! {
    let mut batch = Vec::new();
    while records.recv_many(&mut batch, MAX_QUEUED_RECORDS).await > 0 {
        let (owners, mut groups) = (registry.get_owners(), BTreeMap::<_, Vec<_>>::new());
        for (pod_name, record) in batch.drain(..) {
            let namespace = (record.topic.as_ref())
                .and_then(|topic| owners.find_owner(topic, record.channel.as_deref()))
                .unwrap_or(&id.namespace);
            groups.entry(namespace).or_default().push((pod_name, record));
        }
        for (namespace, group) in groups {
            let targets = Vec::from_iter(group.iter().map(|(_, record)| get_target(record)));
            let index = ResourceIndex::load(client, id, namespace, &targets).await;
            let events = Api::namespaced(client.clone(), namespace);
            for (pod_name, record) in &group {
                let regarding = index.find_regarded(get_target(record));
                create_event(&events, &build_event(pod_name, record, regarding)).await;
            }
        }
    }
    std::future::pending().await
}

fn get_target(record: &AuditRecord) -> Target<'_> {
    (record.topic.as_deref(), record.channel.as_deref())
}

async fn create_event(events: &Api<Event>, event: &Event) {
    for attempt in 1..=MAX_ATTEMPT_COUNT {
        let Err(error) = events.create(&PostParams::default(), event).await else { return };
        let is_permanent = match &error {
            // Each discovery pod receives a hub's records, and has the same findings.
            kube::Error::Api(status) if status.is_already_exists() => return,
            kube::Error::Api(status) => status.code < 500 && status.code != 429,
            _ => false,
        };
        if is_permanent || attempt == MAX_ATTEMPT_COUNT {
            return tracing::warn!(%error, note = event.note, "cannot create an Event");
        }
        sleep(RETRY_DELAY).await;
    }
}
