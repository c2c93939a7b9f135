//! An NsqCluster, reached through the API server: by port forwarding from its own namespace, and
//! through its gateway from a member namespace.

mod gateway;
mod selection;

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::io;

use anyhow::Context as _;
use futures::future::BoxFuture;
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{ListParams, PartialObjectMeta};
use kube::{Api, Resource, ResourceExt};
use nsq_api::names::{self, ClusterId, Component, Port};
use nsq_api::{NsqCluster, keys};
use nsq_client::{Dialer, Stream};
use serde::de::DeserializeOwned;

pub use gateway::{Gateway, TicketDenied};

/// An NsqCluster and the Kubernetes client that reaches it.
pub struct Cluster {
    client: kube::Client,
    id: ClusterId,
    access: Access,
}

/// How the caller reaches a cluster.
enum Access {
    /// From the cluster's namespace, with the resource as it was at startup.
    Administrator(Box<NsqCluster>),
    Member(Box<Gateway>),
}

impl Cluster {
    /// Returns the cluster's name and namespace.
    pub fn id(&self) -> &ClusterId {
        &self.id
    }

    /// Returns the NsqCluster resource, unless the caller is in a member namespace.
    pub fn resource(&self) -> Option<&NsqCluster> {
        match &self.access {
            Access::Administrator(resource) => Some(resource),
            Access::Member(_) => None,
        }
    }

    /// Returns the gateway, if the caller is in a member namespace.
    pub fn gateway(&self) -> Option<&Gateway> {
        match &self.access {
            Access::Administrator(_) => None,
            Access::Member(gateway) => Some(gateway),
        }
    }

    /// Returns the caller's namespace: the cluster's own, or a member.
    pub fn namespace(&self) -> &str {
        self.gateway().map_or(&self.id.namespace, Gateway::namespace)
    }

    /// Returns the name under which the API server authenticates the caller.
    pub async fn fetch_user_name(&self) -> anyhow::Result<String> {
        gateway::fetch_user_name(&self.client).await
    }

    /// Lists the objects of kind `K` in the caller's namespace.
    pub async fn list_objects<K>(&self, params: &ListParams) -> anyhow::Result<Vec<K>>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
        K: Clone + Debug + DeserializeOwned,
    {
        let api = Api::<K>::namespaced(self.client.clone(), self.namespace());
        Ok(api.list(params).await.map_err(simplify_error)?.items)
    }

    /// Returns the address of `port` on each hub. A consumer of all hubs receives all of the
    /// cluster's messages.
    pub async fn list_hub_addresses(&self, port: Port) -> anyhow::Result<Vec<String>> {
        let hub_count = match &self.access {
            Access::Administrator(resource) => resource.spec.hubs.replicas.unsigned_abs(),
            Access::Member(gateway) => {
                // Clients retry a failed connection, which would delay this error.
                gateway.check_ticket_permission().await?;
                gateway.fetch_hub_count().await?
            }
        };
        let to_address =
            |ordinal| format_address(&self.id.hub_pod_name(ordinal), &self.id.namespace, port);
        Ok((0..hub_count).map(to_address).collect())
    }

    /// Like [`Self::lookup_address`], but in a member namespace it needs only the role `view`.
    pub fn read_only_lookup_address(&self) -> String {
        self.gateway().map_or_else(|| self.lookup_address(), Gateway::viewer_address)
    }

    /// Returns the address of the cluster's lookup API.
    pub fn lookup_address(&self) -> String {
        format_address(&self.id.lookup_service_name(), &self.id.namespace, names::LOOKUP_PORT)
    }

    /// Returns the label selector for a component's pods. The hubs' selector also matches their
    /// volume claims.
    pub fn build_selector(&self, component: Component) -> ListParams {
        let labels = self.id.build_selector(component);
        let pairs = labels.as_object().into_iter().flatten();
        let pairs = pairs.map(|(key, value)| format!("{key}={}", value.as_str().unwrap_or("")));
        ListParams::default().labels(&pairs.collect::<Vec<_>>().join(","))
    }

    /// Lists the pods of `component`.
    pub async fn list_pods(&self, component: Component) -> anyhow::Result<Vec<Pod>> {
        self.list_objects(&self.build_selector(component)).await
    }

    /// Lists the pods that are labelled as members of the cluster and have not terminated. In a
    /// member namespace, it lists only those of that namespace.
    pub async fn list_members(&self) -> anyhow::Result<Vec<Pod>> {
        let label =
            ListParams::default().labels(&format!("{}={}", keys::CLUSTER_LABEL, self.id.name));
        let mut pods = self.list_in_member_namespaces::<Pod>(&label).await?;
        pods.retain(|pod| {
            let cluster_namespace =
                pod.labels().get(keys::CLUSTER_NAMESPACE_LABEL).cloned().or(pod.namespace());
            let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
            cluster_namespace.as_ref() == Some(&self.id.namespace)
                && !matches!(phase, Some("Succeeded" | "Failed"))
        });
        Ok(pods)
    }

    /// Lists the metadata of the member namespaces' running and pending pods that name no cluster.
    pub async fn list_unlabelled_pods(&self) -> anyhow::Result<Vec<PartialObjectMeta<Pod>>> {
        let params = ListParams::default()
            .labels(&format!("!{}", keys::CLUSTER_LABEL))
            .fields("status.phase!=Succeeded,status.phase!=Failed");
        self.list_in_member_namespaces(&params).await
    }

    /// With a `namespaceSelector`, it lists all namespaces.
    async fn list_in_member_namespaces<K>(&self, params: &ListParams) -> anyhow::Result<Vec<K>>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
        K: Clone + Debug + DeserializeOwned,
    {
        let members = self.resource().map(|resource| &resource.spec.members);
        let apis = if members.is_some_and(|members| members.namespace_selector.is_some()) {
            vec![Api::<K>::all(self.client.clone())]
        } else {
            let namespaces = members.iter().flat_map(|members| &members.namespaces);
            let namespaces =
                BTreeSet::from_iter(namespaces.map(String::as_str).chain([self.namespace()]));
            namespaces.into_iter().map(|name| Api::namespaced(self.client.clone(), name)).collect()
        };
        let mut objects = Vec::new();
        for api in apis {
            objects.extend(api.list(params).await.map_err(simplify_error)?);
        }
        Ok(objects)
    }

    /// Returns the HTTP addresses of all hubs, including those being decommissioned, and of running
    /// sidecars.
    pub async fn list_broker_addresses(&self) -> anyhow::Result<Vec<String>> {
        let (hubs, members) =
            futures::try_join!(self.list_pods(Component::Hub), self.list_members())?;
        let pods = hubs.into_iter().chain(members.into_iter().filter(is_sidecar_running));
        let to_address = |pod: Pod| {
            format_address(&pod.name_any(), &pod.namespace().unwrap_or_default(), names::HTTP_PORT)
        };
        let mut addresses = self.list_hub_addresses(names::HTTP_PORT).await?;
        addresses.extend(pods.map(to_address));
        addresses.sort();
        addresses.dedup();
        Ok(addresses)
    }

    async fn forward_port(&self, address: &str) -> anyhow::Result<Stream> {
        let (host, port) = address
            .rsplit_once(':')
            .with_context(|| format!("the address {address} has no port"))?;
        let (pod, namespace) = host
            .rsplit_once('.')
            .with_context(|| format!("the address {address} has no namespace"))?;
        let (mut pod, port) = (pod.to_owned(), port.parse()?);
        if port == names::LOOKUP_PORT.number {
            let ready = self.list_pods(Component::Discovery).await?.into_iter().find(is_ready);
            pod = ready.context("no discovery pod is ready")?.name_any();
        }
        let pods = Api::<Pod>::namespaced(self.client.clone(), namespace);
        let forwarder = pods.portforward(&pod, &[port]).await.map_err(simplify_error);
        let stream = forwarder
            .with_context(|| format!("cannot forward port {port} of the pod {namespace}/{pod}"))?
            .take_stream(port);
        Ok(Box::new(stream.context("the port was not forwarded")?))
    }
}

/// Opens no local port, which would give other users of this machine loopback access to the pod.
impl Dialer for Cluster {
    fn dial<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Stream>> {
        match self.gateway() {
            Some(gateway) => gateway.dial(address),
            None => {
                Box::pin(async move { self.forward_port(address).await.map_err(flatten_error) })
            }
        }
    }

    fn server_name<'a>(&self, _: &'a str) -> &'a str {
        "localhost"
    }
}

fn flatten_error(error: anyhow::Error) -> io::Error {
    io::Error::other(nsq_flags::format_error_chain(&*error))
}

fn format_address(pod: &str, namespace: &str, port: Port) -> String {
    format!("{pod}.{namespace}:{}", port.number)
}

/// Reduces a kube error to its message, because its full text is repetitive and includes whole
/// objects.
fn simplify_error(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => anyhow::anyhow!("{}", status.message.trim()),
        other => anyhow::anyhow!("{}", anyhow::Error::from(other).root_cause()),
    }
}

/// Returns whether `pod` is Ready and not being deleted.
pub fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    pod.metadata.deletion_timestamp.is_none()
        && conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

/// Returns whether the broker container of `pod` has started.
pub fn is_sidecar_running(pod: &Pod) -> bool {
    let mut items =
        pod.status.iter().flat_map(|item| item.init_container_statuses.iter().flatten());
    items.any(|container| {
        container.name == names::BROKER_CONTAINER && container.started == Some(true)
    })
}
