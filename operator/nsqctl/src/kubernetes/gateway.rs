//! Opens tunnels to a cluster's gateway, with the caller's role in a member namespace.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, anyhow};
use futures::future::BoxFuture;
use http_body_util::BodyExt;
use hyper::header::{CONNECTION, UPGRADE};
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use k8s_openapi::api::core::v1::Service;
use kube::api::{DeleteParams, ListParams, PostParams};
use kube::client::Body;
use kube::{Api, ResourceExt};
use nsq_api::gateway::{Credential, TUNNEL_HEADER, TUNNEL_PROTOCOL, TunnelRequest};
use nsq_api::names::{COMPONENT_LABEL, ClusterId, Component, GATEWAY_PORT, TCP_PORT};
use nsq_api::{AccessTicket, AccessTicketSpec};
use nsq_client::{Dialer, HttpClient, Stream};
use serde_json::Value;

use super::{flatten_error, format_address, simplify_error};

const HUB_COUNT_TIMEOUT: Duration = Duration::from_secs(30);

/// A cluster as the users of one member namespace reach it.
#[derive(Clone)]
pub struct Gateway {
    client: kube::Client,
    cluster_id: ClusterId,
    namespace: String,
    service_uid: String,
}

/// The caller may not create an AccessTicket.
#[derive(Debug, thiserror::Error)]
#[error(
    "the user {user:?} may not create accesstickets.kube-nsq.dev in the namespace {namespace}, \
     which the roles edit and admin allow"
)]
pub struct TicketDenied {
    user: String,
    namespace: String,
}

impl Gateway {
    /// Returns a gateway for each cluster that has a sidecars' Service in the member `namespace`.
    pub async fn list_in_namespace(
        client: &kube::Client,
        namespace: &str,
    ) -> anyhow::Result<Vec<Self>> {
        let selector = format!("{COMPONENT_LABEL}={}", Component::Sidecar.as_str());
        let services = Api::<Service>::namespaced(client.clone(), namespace);
        let services = services.list(&ListParams::default().labels(&selector)).await;
        let services = (services.map_err(simplify_error))
            .with_context(|| format!("cannot list Services in {namespace}"))?;
        let to_gateway = |service: Service| {
            let cluster_id = ClusterId::from_owner_labels(&service)
                .filter(|id| id.namespace != namespace)
                .filter(|id| id.sidecars_name(namespace) == service.name_any())?;
            let (client, namespace) = (client.clone(), namespace.to_owned());
            Some(Self { client, cluster_id, namespace, service_uid: service.uid()? })
        };
        Ok(services.into_iter().filter_map(to_gateway).collect())
    }

    /// Returns the cluster's name and namespace.
    pub fn cluster_id(&self) -> &ClusterId {
        &self.cluster_id
    }

    /// Returns the member namespace.
    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    /// Returns the address of the routes that the role `view` may use. Dialing any other address
    /// creates an AccessTicket.
    pub fn viewer_address(&self) -> String {
        let id = &self.cluster_id;
        format_address(&id.lookup_service_name(), &id.namespace, GATEWAY_PORT)
    }

    /// Returns the cluster's desired number of hubs.
    pub async fn fetch_hub_count(&self) -> anyhow::Result<u32> {
        let http = HttpClient::new(Arc::new(self.clone()), HUB_COUNT_TIMEOUT, HUB_COUNT_TIMEOUT);
        http.get(&self.viewer_address(), "/hub-count").await
    }

    /// Fails with [`TicketDenied`] unless the caller may create AccessTickets.
    pub async fn check_ticket_permission(&self) -> anyhow::Result<()> {
        self.create_ticket("dry-run", &PostParams { dry_run: true, ..PostParams::default() }).await
    }

    async fn connect(&self, address: &str) -> anyhow::Result<Stream> {
        if address == self.viewer_address() {
            return self.open_tunnel(Credential::ServiceUid(self.service_uid.clone()), None).await;
        }
        let hub_suffix = format_address("", &self.cluster_id.namespace, TCP_PORT);
        let hub = address.strip_suffix(&hub_suffix).and_then(nsq_catalog::parse_ordinal);
        let secret = format!("{:016x}{:016x}", getrandom::u64()?, getrandom::u64()?);
        let name = AccessTicket::derive_name(&secret, &self.cluster_id);
        self.create_ticket(&name, &PostParams::default()).await?;
        let result = self.open_tunnel(Credential::TicketSecret(secret), hub).await;
        if result.is_err() {
            // The gateway may have deleted it already.
            self.create_ticket_api().delete(&name, &DeleteParams::default()).await.ok();
        }
        result
    }

    async fn create_ticket(&self, name: &str, params: &PostParams) -> anyhow::Result<()> {
        let user = fetch_user_name(&self.client).await?;
        let ticket = AccessTicket::new(name, AccessTicketSpec { user: user.clone() });
        match self.create_ticket_api().create(params, &ticket).await {
            Ok(_) => Ok(()),
            // An admission policy's rejection has the same code, and another message.
            Err(kube::Error::Api(status))
                if status.code == StatusCode::FORBIDDEN.as_u16()
                    && status.message.contains("cannot create resource") =>
            {
                Err(TicketDenied { user, namespace: self.namespace.clone() }.into())
            }
            Err(error) => Err(simplify_error(error).context("cannot create an AccessTicket")),
        }
    }

    fn create_ticket_api(&self) -> Api<AccessTicket> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    async fn open_tunnel(
        &self,
        credential: Credential,
        hub: Option<u32>,
    ) -> anyhow::Result<Stream> {
        let id = &self.cluster_id;
        let tunnel = TunnelRequest { namespace: self.namespace.clone(), credential, hub };
        let (namespace, service) = (&id.namespace, id.gateway_proxy_name());
        let request =
            Request::get(format!("/api/v1/namespaces/{namespace}/services/{service}/proxy/tunnel"))
                .header(CONNECTION, "Upgrade")
                .header(UPGRADE, TUNNEL_PROTOCOL)
                .header(TUNNEL_HEADER, serde_json::to_string(&tunnel)?)
                .body(Body::empty())?;
        let upgrade = async {
            let response = self.client.send(request).await.map_err(simplify_error)?;
            let status = response.status();
            if status == StatusCode::SWITCHING_PROTOCOLS {
                return Ok(hyper::upgrade::on(response).await?);
            }
            // The gateway explains an error in `detail`, and the API server in `message`.
            let body = response.into_body().collect().await?.to_bytes();
            let body: Value = serde_json::from_slice(&body).unwrap_or_default();
            let cause = body["detail"].as_str().or(body["message"].as_str());
            Err(anyhow!("{} ({status})", cause.unwrap_or("unexpected response")))
        };
        let stream = upgrade.await.with_context(|| format!("cannot connect to NsqCluster {id}"))?;
        Ok(Box::new(TokioIo::new(stream)))
    }
}

impl Dialer for Gateway {
    fn dial<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Stream>> {
        Box::pin(async move { self.connect(address).await.map_err(flatten_error) })
    }
}

/// Returns the name under which the API server authenticates `client`.
pub async fn fetch_user_name(client: &kube::Client) -> anyhow::Result<String> {
    let reviews = Api::<SelfSubjectReview>::all(client.clone());
    let review = reviews.create(&PostParams::default(), &SelfSubjectReview::default()).await;
    let review = review.map_err(simplify_error).context("cannot create a SelfSubjectReview")?;
    let user = review.status.and_then(|status| status.user_info?.username);
    user.context("the SelfSubjectReview has no user name")
}
