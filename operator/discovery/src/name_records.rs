//! The `/name-records` API, from which the operator reads who owns the names that are not declared.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::request::Parts;
use axum::routing::post;
use axum::{Json, Router};
use nsq_catalog::{AdminError, CatalogKey, NameCounts, NameRecord};
use nsq_http::{AdminAccess, ApiResult, build_json_response};
use nsq_lookup::Brokers;
use nsq_peer::{AdminRequest, AdminResponse};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::cluster_state::ClusterState;
use crate::registry::BrokerRegistry;

/// The path to which a [`NameQuery`] is posted, with the admin token. The response is a
/// [`NameResponse`].
pub const NAME_RECORDS_PATH: &str = "/name-records";

/// The shard whose catalog is read. A shard that a scale-up has added may lack older entries.
const OLDEST_SHARD: u32 = 0;
const REVISION_TIMEOUT: Duration = Duration::from_millis(800);

/// A request for the records of `keys`, from a catalog that has applied `revision`.
#[derive(Debug, Deserialize, Serialize)]
pub struct NameQuery {
    pub revision: u64,
    pub keys: Vec<CatalogKey>,
}

/// The response to a [`NameQuery`].
#[derive(Debug, Deserialize, Serialize)]
pub struct NameResponse {
    /// In the order of the query's keys.
    pub records: Vec<NameRecord>,
    /// The declared and retained names of each namespace.
    pub owned_counts: BTreeMap<String, NameCounts>,
}

pub(crate) fn build_router(registry: Arc<BrokerRegistry>, access: AdminAccess) -> Router {
    Router::new().route(NAME_RECORDS_PATH, post(handle_query)).with_state((registry, access))
}

async fn handle_query(
    State((registry, access)): State<(Arc<BrokerRegistry>, AdminAccess)>,
    request: Parts,
    Json(NameQuery { revision, keys }): Json<NameQuery>,
) -> ApiResult {
    access.check(&request)?;
    let create_error = |cause: &str| AdminError::Unavailable(cause.to_owned());
    let hub = {
        let state = registry.subscribe();
        let state = state.borrow();
        if state.iter_live_hubs().any(|hub| !hub.supports_replication) {
            return Err(create_error("a hub of release 0.1.0 records no owners").into());
        }
        state.id().hub_pod_name(OLDEST_SHARD)
    };
    let has_revision = |state: &ClusterState| {
        state.find_leader(OLDEST_SHARD).is_some_and(|leader| {
            leader.hub.supports_replication && leader.report.revision >= revision.max(1)
        })
    };
    timeout(REVISION_TIMEOUT, registry.wait_until(has_revision)).await.map_err(|_| {
        create_error(&format!("shard {OLDEST_SHARD} has no leader with revision {revision}"))
    })?;
    match tokio::try_join!(
        registry.send_request(&hub, AdminRequest::GetNameRecords(keys)),
        registry.send_request(&hub, AdminRequest::CountOwnedNames),
    )? {
        (AdminResponse::NameRecords(records), AdminResponse::OwnedNames(owned_counts)) => {
            Ok(build_json_response(&NameResponse { records, owned_counts }))
        }
        _ => Err(create_error("the hub's response has no name records").into()),
    }
}

#[cfg(test)]
mod tests {
    use nsq_net::SocketAddrs;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::sync::mpsc;

    use super::*;
    use crate::cluster_state::fixtures::{create_hub_report, create_state};
    use crate::cluster_state::{ConnectionState, LinkRequest};
    use crate::endpoints::Endpoint;

    /// Posts a query for `revision` to a discovery whose only hub has revision 7, and returns the
    /// HTTP response.
    async fn send_query(revision: u64, supports_replication: bool, access: AdminAccess) -> String {
        let report = create_hub_report(0, &[(0, 0)], &[]);
        let registry = Arc::new(BrokerRegistry::new(create_state([report.clone()]), None));
        let (requests, mut receiver) = mpsc::channel(1);
        let connection =
            ConnectionState::Live { report: Arc::new(report), requests, supports_replication };
        registry.record_connection(&Endpoint::example("main-hub-0", "10.0.0.1"), connection);
        tokio::spawn(async move {
            while let Some(LinkRequest::Admin { request, shard: Some(0), response_sender }) =
                receiver.recv().await.map(|request| *request)
            {
                let record = NameRecord { first_creation_time: Some(5), ..NameRecord::default() };
                let response = match request {
                    AdminRequest::CountOwnedNames => AdminResponse::OwnedNames(BTreeMap::new()),
                    _ => AdminResponse::NameRecords(vec![record]),
                };
                response_sender.send(Ok(response)).unwrap();
            }
        });

        let (mut client, server) = tokio::io::duplex(4096);
        tokio::spawn(nsq_http::serve_connection(
            server,
            SocketAddrs::LOOPBACK,
            build_router(registry, access),
        ));
        let body =
            serde_json::to_string(&NameQuery { revision, keys: vec![CatalogKey::for_topic("t")] })
                .unwrap();
        let request = format!(
            "POST {NAME_RECORDS_PATH} HTTP/1.1\r\nConnection: close\r\n\
             Content-Type: application/json\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        client.write_all(request.as_bytes()).await.unwrap();
        let mut response = String::new();
        client.read_to_string(&mut response).await.unwrap();
        response
    }

    #[tokio::test(start_paused = true)]
    async fn query_needs_admin_access_and_an_upgraded_hub_with_the_revision() {
        for (revision, supports_replication, access, expected) in [
            (7, true, AdminAccess::Loopback, r#"[{"firstCreationTime":5}]"#),
            (8, true, AdminAccess::Loopback, "no leader with revision 8"),
            (7, false, AdminAccess::Loopback, "records no owners"),
            (7, true, AdminAccess::DenyAll, "FORBIDDEN"),
        ] {
            let response = send_query(revision, supports_replication, access).await;
            assert!(response.contains(expected), "{response}");
        }
    }
}
