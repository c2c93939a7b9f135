//! Fetches the state of replication from discovery.

use hyper::StatusCode;
use nsq_client::ApiError;
use nsq_peer::ShardSummary;
use serde::Deserialize;

use crate::broker_set::BrokerSet;

/// Discovery's response to `/shards`.
#[derive(Default, Deserialize)]
pub struct ShardsResponse {
    pub shards: Vec<ShardSummary>,
    pub are_records_lost: bool,
}

/// Fetches the shards, except those that a scale-down has removed, from the first lookup server
/// that responds. There are none without a lookup server, or if it does not support replication.
pub async fn fetch_shards(brokers: &BrokerSet) -> anyhow::Result<ShardsResponse> {
    let is_missing_route = |error: &ApiError| error.status == StatusCode::NOT_FOUND;
    let mut result = Ok(ShardsResponse::default());
    for address in brokers.lookup_addresses() {
        match brokers.http().get::<ShardsResponse>(&address, "/shards").await {
            Ok(mut response) => {
                response.shards.retain(|shard| !shard.desired_hubs.is_empty());
                return Ok(response);
            }
            Err(error) if error.downcast_ref().is_some_and(is_missing_route) => {}
            Err(error) => result = Err(error.context("cannot list the shards")),
        }
    }
    result
}
