//! Runs the arbiter against an in-memory API server.

use std::collections::BTreeMap;
use std::sync::Mutex;

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Json, Router};
use nsq_api::shards_config_map::{RECORDS_LOST_KEY, format_shard_key};
use nsq_peer::ShardRecords;
use serde_json::{Value, json};

use super::*;
use crate::cluster_state::fixtures::{create_hub_report, create_id, create_record, create_state};

#[derive(Default)]
struct ApiServer {
    /// `None` while the ConfigMap is absent.
    data: Option<BTreeMap<String, String>>,
    resource_version: u64,
    /// Another discovery pod stores this just before the next write.
    concurrent_write: Option<Proposal>,
    is_down: bool,
}

type SharedServer = Arc<Mutex<ApiServer>>;
type ApiResponse = (StatusCode, Json<Value>);

impl ApiServer {
    fn store(&mut self, (shard, record): Proposal) {
        let data = self.data.get_or_insert_default();
        data.insert(format_shard_key(shard), json!(record).to_string());
        self.resource_version += 1;
    }

    fn get_records(&self) -> ShardRecords {
        decide_update(self.data.as_ref().unwrap(), &ShardRecords::new(), &[], false).records
    }

    fn build_response(&self) -> ApiResponse {
        let metadata = json!({ "resourceVersion": self.resource_version.to_string() });
        match &self.data {
            _ if self.is_down => build_error(StatusCode::INTERNAL_SERVER_ERROR, "InternalError"),
            None => build_error(StatusCode::NOT_FOUND, "NotFound"),
            Some(data) => (StatusCode::OK, Json(json!({ "metadata": metadata, "data": data }))),
        }
    }
}

fn build_error(code: StatusCode, reason: &str) -> ApiResponse {
    (code, Json(json!({ "status": "Failure", "reason": reason, "code": code.as_u16() })))
}

async fn handle_put(State(server): State<SharedServer>, Json(new): Json<ConfigMap>) -> ApiResponse {
    let mut server = server.lock().unwrap();
    if let Some(proposal) = server.concurrent_write.take() {
        server.store(proposal);
    }
    if new.metadata.resource_version != Some(server.resource_version.to_string()) {
        return build_error(StatusCode::CONFLICT, "Conflict");
    }
    (server.data, server.resource_version) = (new.data, server.resource_version + 1);
    server.build_response()
}

/// Starts a server with an empty ConfigMap.
fn start_arbiter(registry: &BrokerRegistry) -> (Arbiter<'_>, SharedServer) {
    let server = SharedServer::default();
    server.lock().unwrap().data = Some(BTreeMap::new());
    let handle_get =
        async |State(server): State<SharedServer>| server.lock().unwrap().build_response();
    let routes = Router::new()
        .route("/api/v1/namespaces/shop/configmaps/main-shards", get(handle_get).put(handle_put))
        .with_state(server.clone());
    let mut arbiter = Arbiter::new(&Client::new(routes, "shop"), &create_id(), registry);
    arbiter.request_timeout = MAX_REQUEST_TIMEOUT;
    (arbiter, server)
}

fn get_sent_records(registry: &BrokerRegistry) -> Option<ShardRecords> {
    registry.subscribe_to_directory().borrow().as_ref().unwrap().records.clone()
}

#[tokio::test]
async fn batch_is_one_write_in_which_the_first_proposal_of_a_version_wins() {
    let registry = BrokerRegistry::new(create_state([]), None);
    let (mut arbiter, server) = start_arbiter(&registry);
    assert_eq!(*registry.subscribe_to_directory().borrow(), None);
    let proposals = [(0, 0), (1, 1), (0, 1)].map(|(shard, hub)| (shard, create_record(1, &[hub])));
    arbiter.compare_and_swap(&proposals).await.unwrap();
    arbiter.compare_and_swap(&proposals).await.unwrap();
    let expected = ShardRecords::from_iter(proposals[..2].to_vec());
    let server = server.lock().unwrap();
    assert_eq!((server.get_records(), server.resource_version), (expected.clone(), 1));
    assert_eq!(get_sent_records(&registry), Some(expected));
}

#[tokio::test]
async fn conflict_is_retried_only_for_unchanged_shards() {
    let registry = BrokerRegistry::new(create_state([]), None);
    let (mut arbiter, server) = start_arbiter(&registry);
    let (winner, unrelated) = ((0, create_record(1, &[1])), (1, create_record(1, &[1])));
    server.lock().unwrap().concurrent_write = Some(winner.clone());
    arbiter.compare_and_swap(&[(0, create_record(1, &[0])), unrelated.clone()]).await.unwrap();
    let expected = ShardRecords::from([winner, unrelated]);
    assert_eq!(server.lock().unwrap().get_records(), expected);
    assert_eq!(get_sent_records(&registry), Some(expected));
}

#[tokio::test]
async fn last_directory_remains_while_the_api_is_down() {
    let registry = BrokerRegistry::new(create_state([]), None);
    let (mut arbiter, server) = start_arbiter(&registry);
    arbiter.compare_and_swap(&[(0, create_record(1, &[0]))]).await.unwrap();
    server.lock().unwrap().is_down = true;
    let error = arbiter.process_batch(&[(0, create_record(2, &[0, 1]))]).await.unwrap_err();
    assert_eq!(error.to_string(), "cannot update ConfigMap main-shards");
    assert_eq!(get_sent_records(&registry), Some([(0, create_record(1, &[0]))].into()));
}

#[tokio::test]
async fn lost_records_are_rebuilt_once_all_hubs_have_reported() {
    let (older, newer) = (create_record(3, &[0, 1]), create_record(4, &[1]));
    let lost_key = (RECORDS_LOST_KEY.to_owned(), "true".to_owned());
    for lost_entry in [lost_key, (format_shard_key(5), "{".to_owned())] {
        let first_hub = || create_hub_report(0, &[], &[(0, &older)]);
        let registry = BrokerRegistry::new(create_state([first_hub()]), None);
        let (mut arbiter, server) = start_arbiter(&registry);
        let proposals = [(1, create_record(1, &[1]))];
        for data in [None, Some([lost_entry].into())] {
            server.lock().unwrap().data = data.clone();
            arbiter.loss_time = Some(Instant::now() - REBUILD_DELAY);
            arbiter.compare_and_swap(&proposals).await.unwrap();
            assert_eq!((get_sent_records(&registry), &server.lock().unwrap().data), (None, &data));
        }

        let hubs = [first_hub(), create_hub_report(1, &[], &[(0, &newer)])];
        registry.update(|state| *state = create_state(hubs));
        arbiter.loss_time = None;
        arbiter.compare_and_swap(&[]).await.unwrap();
        assert_eq!(get_sent_records(&registry), None, "the reports may predate the loss");
        arbiter.loss_time = Some(Instant::now() - REBUILD_DELAY);
        arbiter.compare_and_swap(&[]).await.unwrap();
        let expected = [(format_shard_key(0), serde_json::to_string(&newer).unwrap())];
        assert_eq!(server.lock().unwrap().data, Some(expected.into()));
        assert_eq!(get_sent_records(&registry), Some([(0, newer.clone())].into()));
    }
}

#[tokio::test]
async fn restored_config_map_blocks_only_the_shards_whose_record_is_outdated() {
    let newer = create_record(4, &[0]);
    let state = create_state([create_hub_report(0, &[], &[(0, &newer)])]);
    let registry = BrokerRegistry::new(state, None);
    let (mut arbiter, server) = start_arbiter(&registry);
    let (restored, unrelated) = ((0, create_record(2, &[0, 1])), (1, create_record(1, &[1])));
    server.lock().unwrap().store(restored.clone());
    arbiter.compare_and_swap(&[(0, create_record(3, &[0])), unrelated.clone()]).await.unwrap();
    assert_eq!(server.lock().unwrap().get_records(), [restored, unrelated.clone()].into());
    assert_eq!(get_sent_records(&registry), Some([(0, newer), unrelated].into()));
    assert!(registry.subscribe().borrow().compute_convergence().are_records_lost);
}
