//! The mutating admission webhook, which injects a sidecar into each pod that joins a cluster, and
//! validates the custom resources.

mod certificate;
mod overrides;
mod platform;
mod resource_review;
mod server;
mod sidecar;
mod validation;

use std::sync::Arc;

use anyhow::{Context, ensure};
use axum::extract::{DefaultBodyLimit, State};
use axum::routing::post;
use axum::{Json, Router};
use k8s_openapi::api::core::v1::Namespace;
use kube::api::{DynamicObject, PartialObjectMeta};
use kube::core::admission::{AdmissionRequest, AdmissionResponse, AdmissionReview};
use kube::{Api, Client, ResourceExt};
use nsq_api::cache::Cache;
use nsq_api::names::ClusterId;
use nsq_api::{Decoded, NsqCluster, Topic, keys};
use tokio::net::TcpListener;

use self::certificate::ServingCertificate;
use self::sidecar::SidecarInjector;
use crate::early_pod::create_placeholder_cluster;
use crate::installation::Installation;
use crate::metrics::METRICS;
use crate::resource_policy::{ContainerScope, ResourcePolicyCache};

/// Larger than the API server's maximum request size.
const MAX_REVIEW_BYTES: usize = 8 << 20;
/// The API server opens one HTTP/1 connection per concurrent review, and by default runs at most
/// 200 mutating requests per replica.
const MAX_CONNECTION_COUNT: usize = 1024;

/// The webhook's certificate, and the caches from which it serves admission reviews.
pub struct Webhook {
    certificate: Arc<ServingCertificate>,
    client: Client,
    installation: Arc<Installation>,
    clusters: Cache<NsqCluster>,
    topics: Cache<Decoded<Topic>>,
    namespaces: Cache<PartialObjectMeta<Namespace>>,
    resource_policies: ResourcePolicyCache,
}

impl Webhook {
    /// Starts the watches. `name` is that of the Service, Secret and webhook configuration.
    pub fn start(client: &Client, name: &str, installation: Arc<Installation>) -> Arc<Self> {
        let lifetime = installation.certificate_lifetime();
        Arc::new(Self {
            certificate: Arc::new(ServingCertificate::watch(client, name, lifetime)),
            client: client.clone(),
            installation,
            clusters: Cache::watch_all(client, |_| {}),
            topics: crate::resource_budget::watch_resources(client, |_| {}),
            namespaces: Cache::watch_all(client, |_| {}),
            resource_policies: ResourcePolicyCache::watch(client, |_| {}),
        })
    }

    /// The certificate that the webhook serves.
    pub fn certificate(&self) -> &Arc<ServingCertificate> {
        &self.certificate
    }

    /// Whether the caches are synced and the API server trusts the certificate.
    pub fn is_ready(&self) -> bool {
        self.clusters.is_synced()
            && self.topics.is_synced()
            && self.namespaces.is_synced()
            && self.resource_policies.is_synced()
            && self.certificate.is_trusted()
    }

    /// Serves admission reviews over TLS until the future is dropped.
    pub async fn serve(self: Arc<Self>, listener: TcpListener) {
        let acceptor = self.certificate.clone().create_acceptor();
        let routes = Router::new()
            .route("/inject", post(handle_review))
            .route("/validate", post(resource_review::handle_review))
            .layer(DefaultBodyLimit::max(MAX_REVIEW_BYTES))
            .with_state(self);
        server::serve_tls(listener, acceptor, routes, MAX_CONNECTION_COUNT).await;
    }

    async fn mutate_pod(
        &self,
        request: &AdmissionRequest<DynamicObject>,
    ) -> anyhow::Result<AdmissionResponse> {
        let pod = request.object.as_ref().context("the AdmissionReview has no request.object")?;
        let namespace =
            request.namespace.as_deref().context("the AdmissionReview has no request.namespace")?;
        let id = ClusterId {
            name: parse_name_label(pod, keys::CLUSTER_LABEL, "")?,
            namespace: parse_name_label(pod, keys::CLUSTER_NAMESPACE_LABEL, namespace)?,
        };
        let cluster = self.get_cluster_for_member(&id, namespace).await?;
        let is_early = cluster.is_none();
        let has_controller =
            pod.owner_references().iter().any(|owner| owner.controller == Some(true));
        ensure!(!(is_early && has_controller), "{}", describe_missing_cluster(&id));
        let cluster = cluster.unwrap_or_else(|| Arc::new(create_placeholder_cluster(&id)));
        let topics = sidecar::select_topics(&id, namespace, self.topics.store().state());
        let policy = self.resource_policies.get_policy(namespace, ContainerScope::Sidecar);
        let injector = SidecarInjector::new(&self.installation, &cluster, &topics, &policy);
        let original = serde_json::to_value(pod)?;
        let mut injected = original.clone();
        let mut warnings = injector.inject(&mut injected, namespace)?;
        if is_early {
            self.installation.defer_cluster_flags(&mut injected, &cluster);
            warnings.push(format!("the pod cannot start yet: {}", describe_missing_cluster(&id)));
        }

        let mut response = AdmissionResponse::from(request);
        response.warnings = Some(warnings);
        Ok(response.with_patch(json_patch::diff(&original, &injected))?)
    }

    /// Returns the cluster `id`. Fails if it exists and `member_namespace` is not a member.
    async fn get_cluster_for_member(
        &self,
        id: &ClusterId,
        member_namespace: &str,
    ) -> anyhow::Result<Option<Arc<NsqCluster>>> {
        let cached = self
            .clusters
            .get(Some(&id.namespace), &id.name)
            .zip(self.namespaces.get(None, member_namespace));
        if let Some((cluster, _)) =
            cached.filter(|(cluster, namespace)| cluster.is_member_namespace(namespace))
        {
            return Ok(Some(cluster));
        }
        // The caches may lack objects that were applied with the pod, so a rejection is confirmed
        // by an uncached read.
        let clusters = Api::<NsqCluster>::namespaced(self.client.clone(), &id.namespace);
        let cluster = clusters
            .get_opt(&id.name)
            .await
            .with_context(|| format!("cannot read NsqCluster {id}"))?;
        let Some(cluster) = cluster else { return Ok(None) };
        let namespace =
            Api::<Namespace>::all(self.client.clone()).get_metadata(member_namespace).await;
        let namespace =
            namespace.with_context(|| format!("cannot read namespace {member_namespace}"))?;
        ensure!(
            cluster.is_member_namespace(&namespace),
            "NsqCluster {id} does not admit pods of namespace {member_namespace}; \
             add that to its spec.members"
        );
        Ok(Some(Arc::new(cluster)))
    }
}

fn describe_missing_cluster(id: &ClusterId) -> String {
    format!(
        "NsqCluster {id} does not exist; create it, or correct the pod's labels {} and {}",
        keys::CLUSTER_LABEL,
        keys::CLUSTER_NAMESPACE_LABEL
    )
}

/// Returns the value of the label `key`, or `default`. It is validated here because it becomes part
/// of a request path, and the API server validates labels only after mutation.
fn parse_name_label(pod: &DynamicObject, key: &str, default: &str) -> anyhow::Result<String> {
    let name = pod.labels().get(key).map_or(default, String::as_str);
    let is_allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-');
    ensure!(
        !name.is_empty() && name.bytes().all(is_allowed),
        "the label {key} must be a name of a-z, 0-9 and '-', not {name:?}"
    );
    Ok(name.to_owned())
}

/// The pod is untyped, so that the patch preserves fields from newer Kubernetes versions.
async fn handle_review(
    State(webhook): State<Arc<Webhook>>,
    Json(review): Json<AdmissionReview<DynamicObject>>,
) -> Json<AdmissionReview<DynamicObject>> {
    let response = match review.try_into() {
        Ok(request) => webhook.mutate_pod(&request).await.unwrap_or_else(|error| {
            let cause = nsq_flags::format_error_chain(error.as_ref());
            tracing::info!(namespace = request.namespace, cause, "rejected a pod");
            AdmissionResponse::from(&request).deny(cause)
        }),
        Err(error) => AdmissionResponse::invalid(error),
    };
    METRICS.record_injection(response.allowed);
    Json(response.into_review())
}
