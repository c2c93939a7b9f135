//! Reads the catalog's records of names from a cluster's discovery.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use axum::http::{Request, header};
use nsq_catalog::CatalogKey;
use nsq_client::{HttpClient, TcpDialer};
use nsq_discovery::name_records::{NAME_RECORDS_PATH, NameQuery, NameResponse};
use tokio::time::{Instant, sleep_until};

use crate::decisions::name_owners::{NAMES_PER_REQUEST, NameRecords, OwnedCounts};

/// Short, because changes to the declared topics, such as to their access, wait for it.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(1);

/// Further requests start for this long for each resource of the cluster, which is about the cost of
/// a reconcile. So the number of reconciles does not grow with the number of new names, and new names
/// are read although a large revision, which hubs apply slowly, precedes each reconcile.
const FETCH_TIME_PER_RESOURCE: Duration = Duration::from_micros(30);
const RETRY_DELAY: Duration = Duration::from_millis(100);

/// The address of discovery, and the cluster's admin token.
pub struct NameClient {
    pub address: SocketAddr,
    pub admin_token: Vec<u8>,
}

impl NameClient {
    /// Returns the records of the first of `keys`, and the number of each namespace's names, from a
    /// catalog that has applied `revision`. Later reconciles read the others.
    pub async fn fetch_records(
        &self,
        revision: u64,
        mut keys: &[CatalogKey],
        resource_count: usize,
    ) -> (NameRecords, OwnedCounts) {
        let deadline = Instant::now() + FETCH_TIME_PER_RESOURCE * resource_count as u32;
        let (mut records, mut counts) = (NameRecords::new(), OwnedCounts::new());
        while let Some(chunk) = keys.chunks(NAMES_PER_REQUEST).next() {
            match self.send_query(&NameQuery { revision, keys: chunk.to_vec() }).await {
                Ok(response) => {
                    records.extend(chunk.iter().cloned().zip(response.records));
                    (counts, keys) = (response.owned_counts, &keys[chunk.len()..]);
                }
                Err(error) => {
                    tracing::info!("cannot read the owners of new names: {error:#}");
                    sleep_until(deadline.min(Instant::now() + RETRY_DELAY)).await;
                }
            }
            if Instant::now() >= deadline {
                break;
            }
        }
        (records, counts)
    }

    async fn send_query(&self, query: &NameQuery) -> anyhow::Result<NameResponse> {
        let request = Request::post(format!("http://{}{NAME_RECORDS_PATH}", self.address))
            .header(header::AUTHORIZATION, [b"Bearer ", self.admin_token.trim_ascii()].concat())
            .header(header::CONTENT_TYPE, "application/json")
            .body(serde_json::to_vec(query)?.into())?;
        let http = HttpClient::new(Arc::new(TcpDialer), REQUEST_TIMEOUT, REQUEST_TIMEOUT);
        let (status, body) = http.send(request).await?;
        ensure!(status.is_success(), "{status}: {}", String::from_utf8_lossy(&body));
        Ok(serde_json::from_slice(&body)?)
    }
}
