//! Describes an administrative action as an Event.

use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::api::events::v1::Event;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta};
use k8s_openapi::jiff::Timestamp;
use nsq_auth::Resource;
use nsq_peer::{AdminInterface, AuditRecord};

/// The API server's limit.
pub const MAX_NOTE_BYTES: usize = 1024;

/// Builds the Event of a request that the pod `pod_name` executed. Its name depends only on those,
/// so a second creation fails.
pub fn build_event(pod_name: &str, record: &AuditRecord, regarding: ObjectReference) -> Event {
    let name = format!("{pod_name}.{:x}", record.time);
    Event {
        type_: Some(if record.is_complete { "Normal" } else { "Warning" }.to_owned()),
        reason: Some(select_reason(record).to_owned()),
        action: Some(record.operation.clone()),
        ..build_base_event(name, pod_name, record.time, format_note(pod_name, record), regarding)
    }
}

/// Builds an Event without its type, reason and action. It truncates `note` to the API's limit.
pub fn build_base_event(
    name: String,
    pod_name: &str,
    time: u64,
    mut note: String,
    regarding: ObjectReference,
) -> Event {
    note.truncate(note.floor_char_boundary(MAX_NOTE_BYTES));
    Event {
        metadata: ObjectMeta { name: Some(name), ..ObjectMeta::default() },
        event_time: Timestamp::from_nanosecond(time.into()).ok().map(MicroTime),
        note: Some(note),
        regarding: Some(regarding),
        reporting_controller: Some("kube-nsq.dev/discovery".to_owned()),
        reporting_instance: Some(pod_name.to_owned()),
        ..Event::default()
    }
}

fn select_reason(record: &AuditRecord) -> &'static str {
    match record.operation.split('/').next().unwrap_or_default() {
        _ if !record.is_complete => "AdminRequestIncomplete",
        "config" => "Configured",
        "delete" => "Deleted",
        "empty" => "Emptied",
        "messages" => "MessagesChanged",
        "pause" => "Paused",
        "promote" => "Promoted",
        "redrive" => "Redriven",
        "rewind" => "Rewound",
        "tombstone" => "Tombstoned",
        "unpause" => "Unpaused",
        _ => "Administered",
    }
}

fn format_note(pod_name: &str, record: &AuditRecord) -> String {
    let AuditRecord { actor, operation, arguments, .. } = record;
    let mut note = format!("{actor} ran {operation}");
    if let Some(topic) = &record.topic {
        let resource =
            Resource { topic, channel: record.channel.as_deref(), ..Resource::default() };
        note += &format!(" on {resource}");
    }
    note += &match record.interface {
        AdminInterface::Broker => format!(", at {pod_name}"),
        AdminInterface::Lookup => ", through the lookup API".to_owned(),
        AdminInterface::Ui => ", in the admin UI".to_owned(),
        AdminInterface::Gateway => ", with nsqctl".to_owned(),
    };
    if !record.is_complete {
        note += "; it failed, and may have taken effect in part";
    }
    if !arguments.is_empty() {
        note += &format!(" ({})", arguments.join(" "));
    }
    note
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn event_names_the_actor_and_the_operation_within_the_note_limit() {
        let mut record = AuditRecord {
            time: 0xabc,
            operation: "rewind".to_owned(),
            topic: Some("orders".to_owned()),
            channel: Some("billing".to_owned()),
            arguments: vec!["to=\"Beginning\"".to_owned()],
            actor: "alice".to_owned(),
            interface: AdminInterface::Broker,
            is_complete: true,
        };
        let event = build_event("main-hub-0", &record, ObjectReference::default());
        assert_eq!(event.metadata.name.unwrap(), "main-hub-0.abc");
        assert_eq!(event.reason.unwrap(), "Rewound");
        let expected =
            "alice ran rewind on the channel orders/billing, at main-hub-0 (to=\"Beginning\")";
        assert_eq!(event.note.unwrap(), expected);

        (record.actor, record.is_complete) = ("€".repeat(512), false);
        let event = build_event("main-hub-0", &record, ObjectReference::default());
        assert_eq!(event.note.unwrap().len(), MAX_NOTE_BYTES - 1);
        assert_eq!(event.type_.unwrap(), "Warning");
    }
}
