//! A layer that records the administrative requests that a router executes.

use std::time::{SystemTime, UNIX_EPOCH};

use axum::Router;
use axum::extract::Request;
use axum::http::Method;
use axum::middleware::{Next, from_fn};
use nsq_auth::Principal;
use nsq_http::Params;
use nsq_net::SocketAddrs;
use nsq_peer::{AdminInterface, AuditRecord, USER_HEADER};

/// Search terms are not among these, since they can quote a message's body.
const RECORDED_PARAMS: [&str; 7] = ["from", "to", "id", "origin", "shard", "hub", "node"];

/// Keeps a record within the 1 KiB of an Event's note, whatever a client sends.
const MAX_VALUE_CHARS: usize = 80;

/// Calls `on_record` for each request to `routes` that changes something, except for creations,
/// which any client may make, and enqueued messages, which are publishes.
pub fn add_audit_layer(
    routes: Router,
    interface: AdminInterface,
    on_record: impl Fn(AuditRecord) + Clone + Send + Sync + 'static,
) -> Router {
    routes.layer(from_fn(move |request: Request, next: Next| {
        let (record, on_record) = (create_record(&request, interface), on_record.clone());
        async move {
            let Some(record) = record else { return next.run(request).await };
            // A separate task, so that a client cannot prevent the record by disconnecting.
            let task = tokio::spawn(async move {
                let response = next.run(request).await;
                if !response.status().is_client_error() {
                    let record =
                        AuditRecord { is_complete: response.status().is_success(), ..record };
                    let AuditRecord { actor, operation, topic, channel, is_complete, .. } = &record;
                    tracing::info!(actor, operation, topic, channel, is_complete, "admin request");
                    on_record(record);
                }
                response
            });
            task.await.expect("the task is never aborted")
        }
    }))
}

fn create_record(request: &Request, interface: AdminInterface) -> Option<AuditRecord> {
    if ![Method::POST, Method::PUT].contains(request.method()) {
        return None;
    }
    let params = Params::parse(request.uri()).ok()?;
    let get_param = |name| params.get(name).map(|value| truncate_value(&value));
    let path = request.uri().path();
    let path = path.strip_prefix("/api").unwrap_or(path).trim_start_matches('/');
    let (noun, verb) = path.split_once('/').unwrap_or((path, ""));
    let operation = match (noun, verb, interface) {
        ("change", ..) => get_param("action")?,
        // Lookup's deletions delete nothing.
        ("topic", "delete", AdminInterface::Lookup) => "tombstone".to_owned(),
        ("channel", "delete", AdminInterface::Lookup) => return None,
        ("topic" | "channel" | "shard", ..) => truncate_value(verb),
        _ => truncate_value(path),
    };
    let has_topic = !["shard", "config"].contains(&noun);
    let format_argument = |name| Some(format!("{name}={:?}", get_param(name)?));
    (operation != "create" && operation != "messages/enqueue").then(|| AuditRecord {
        time: SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64,
        operation,
        topic: get_param("topic").filter(|_| has_topic),
        channel: get_param("channel").filter(|_| has_topic && noun != "topic"),
        arguments: RECORDED_PARAMS.into_iter().filter_map(format_argument).collect(),
        actor: describe_actor(request),
        interface,
        is_complete: false,
    })
}

fn describe_actor(request: &Request) -> String {
    if let Some(principal @ Principal::NamespaceAdministrator { .. }) = request.extensions().get() {
        return principal.to_string();
    }
    let actor = match request.extensions().get::<SocketAddrs>() {
        Some(addresses) if !addresses.is_local() => {
            format!("an administrator at {}", addresses.remote.ip())
        }
        _ => "an administrator on loopback".to_owned(),
    };
    match request.headers().get(USER_HEADER).map(|user| String::from_utf8_lossy(user.as_bytes())) {
        Some(user) => format!("{actor} (self-reported as {:?})", truncate_value(&user)),
        None => actor,
    }
}

fn truncate_value(value: &str) -> String {
    value.chars().take(MAX_VALUE_CHARS).collect()
}

#[cfg(test)]
mod tests {
    use axum::body::Body;

    use super::*;

    fn create_request(line: &str) -> Request {
        let (method, uri) = line.split_once(' ').unwrap();
        Request::builder().method(method).uri(uri).body(Body::empty()).unwrap()
    }

    #[test]
    fn record_names_the_operation_and_the_target_that_the_route_uses() {
        use AdminInterface::{Broker, Lookup, Ui};
        for (interface, line, expected) in [
            (Broker, "POST /channel/empty?topic=t&channel=c", Some("empty t c")),
            (Broker, "POST /topic/delete?topic=t&channel=c", Some("delete t")),
            (Broker, "PUT /config/log_level?topic=t", Some("config/log_level")),
            (
                Broker,
                "POST /messages/delete?topic=t&id=7&equals=x",
                Some("messages/delete t id=\"7\""),
            ),
            (Broker, "POST /topic/create?topic=t", None),
            (Broker, "GET /messages?topic=t", None),
            (Lookup, "POST /messages/enqueue?topic=t&channel=c", None),
            (Lookup, "POST /topic/delete?topic=t", Some("tombstone t")),
            (Lookup, "POST /channel/delete?topic=t&channel=c", None),
            (Lookup, "POST /shard/promote?shard=0&hub=1", Some("promote shard=\"0\" hub=\"1\"")),
            (Ui, "POST /api/change?action=pause&topic=t", Some("pause t")),
            (Ui, "POST /api/change?action=create&topic=t", None),
            (Ui, "POST /api/channel/redrive?topic=t&channel=c", Some("redrive t c")),
        ] {
            let summary = create_record(&create_request(line), interface).map(|record| {
                let words =
                    [record.operation].into_iter().chain(record.topic).chain(record.channel);
                Vec::from_iter(words.chain(record.arguments)).join(" ")
            });
            assert_eq!(summary.as_deref(), expected, "{line}");
        }
    }

    #[test]
    fn user_header_is_marked_as_self_reported_and_cannot_replace_a_principal() {
        let mut request = create_request("POST /topic/empty?topic=t");
        request.headers_mut().insert(USER_HEADER, "bob".parse().unwrap());
        let expected = "an administrator on loopback (self-reported as \"bob\")";
        assert_eq!(describe_actor(&request), expected);
        let (namespace, user) = ("shop".to_owned(), Some("alice".to_owned()));
        request.extensions_mut().insert(Principal::NamespaceAdministrator { namespace, user });
        assert_eq!(describe_actor(&request), "the user \"alice\" of the namespace shop");
    }
}
