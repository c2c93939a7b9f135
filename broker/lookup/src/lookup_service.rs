mod messages;

use std::sync::Arc;

use axum::extract::State;
use axum::http::request::Parts;
use base64::prelude::{BASE64_STANDARD, Engine};
use nsq_auth::Principal;
use nsq_catalog::{Action, AdminError, CatalogKey, Change, parse_ordinal};
use nsq_http::{AdminAccess, ApiError, Params};
use nsq_net::SocketAddrs;
use nsq_peer::{AdminRequest, ClientConnection, ShardSummary};

use crate::{Brokers, Node, Promotion, ReplicationSummary, Topology};

/// The operations on a set of brokers that the lookup API, the message API and the admin UI share.
pub struct LookupService<B> {
    brokers: Arc<B>,
    access: AdminAccess,
}

/// The axum extractor of a [`LookupService`].
pub type LookupState<B> = State<Arc<LookupService<B>>>;

impl<B: Brokers> LookupService<B> {
    /// Creates a service over `brokers`. `access` determines who may make admin requests.
    pub fn new(brokers: Arc<B>, access: AdminAccess) -> Self {
        Self { brokers, access }
    }

    /// Checks that `request` is from an administrator of the cluster, and returns its parameters.
    pub fn authorize_admin<'a>(&self, request: &'a Parts) -> Result<Params<'a>, ApiError> {
        match self.identify_client(request)? {
            Principal::Administrator => Params::parse(&request.uri),
            principal => Err(self.deny_request(
                request,
                &format!("it is {principal}, and only the cluster's administrators may"),
            )),
        }
    }

    /// Checks that `request` may perform `action` on the topic or channel that its parameters name,
    /// and returns those.
    pub fn authorize_request<'a>(
        &self,
        request: &'a Parts,
        action: nsq_auth::Action,
    ) -> Result<Params<'a>, ApiError> {
        let (principal, params) = (self.identify_client(request)?, Params::parse(&request.uri)?);
        if *principal != Principal::Administrator {
            let topic = params.get_valid_topic("INVALID_ARG_TOPIC")?;
            let channel = params.get("channel").map(|_| params.get_topic_and_channel());
            let channel = channel.transpose()?.map(|(_, channel)| channel);
            (self.brokers.authorize(principal, action, &topic, channel.as_deref()))
                .map_err(|denial| ApiError::forbidden(denial.to_string()))?;
        }
        Ok(params)
    }

    /// Checks that `request` may administer every channel of `topic`, as an action needs that
    /// changes the messages of all of them.
    pub fn authorize_all_channels(&self, request: &Parts, topic: &str) -> Result<(), ApiError> {
        let principal = self.identify_client(request)?;
        if *principal == Principal::Administrator {
            return Ok(());
        }
        self.get_topology().list_channel_names(topic).into_iter().try_for_each(|channel| {
            let action = nsq_auth::Action::Administer;
            self.brokers.authorize(principal, action, topic, Some(channel)).map_err(|denial| {
                ApiError::forbidden(format!("the request affects every channel, and {denial}"))
            })
        })
    }

    /// Returns the [`Principal`] extension, which an authenticating layer sets. A request without
    /// one must have admin access.
    fn identify_client<'a>(&self, request: &'a Parts) -> Result<&'a Principal, ApiError> {
        if let Some(principal) = request.extensions.get() {
            return Ok(principal);
        }
        self.access.check(request).map_err(|error| self.deny_request(request, error.detail()))?;
        Ok(&Principal::Administrator)
    }

    fn deny_request(&self, request: &Parts, requirement: &str) -> ApiError {
        let address = request.extensions.get().unwrap_or(&SocketAddrs::LOOPBACK).remote.ip();
        ApiError::forbidden(self.brokers.deny_admin_request(
            address,
            request.uri.path(),
            requirement,
        ))
    }

    /// Returns a snapshot of the live brokers, and of the declared topics and channels.
    pub fn get_topology(&self) -> Topology {
        Topology::new(&*self.brokers)
    }

    /// Returns the state of the shards.
    pub fn summarize_replication(&self) -> ReplicationSummary {
        self.brokers.summarize_replication()
    }

    /// Promotes an out-of-sync replica, unless the shard can recover without a loss.
    pub(crate) async fn force_promotion(
        &self,
        promotion: Promotion,
    ) -> Result<ShardSummary, AdminError> {
        self.summarize_replication().check_promotion(promotion)?;
        self.brokers.force_promotion(promotion).await
    }

    /// Returns the clients of `topic` at `node`, or `None` if that broker does not respond.
    pub async fn fetch_clients(&self, node: &Node, topic: &str) -> Option<Vec<ClientConnection>> {
        self.brokers.fetch_clients(node, topic).await
    }

    /// Creates `topic`, and then its `channel` if one is given.
    pub async fn create_entity(
        &self,
        topic: &str,
        channel: Option<String>,
    ) -> Result<(), AdminError> {
        self.apply_change(Action::Create, topic, None).await?;
        if channel.is_some() {
            self.apply_change(Action::Create, topic, channel).await?;
        }
        Ok(())
    }

    /// Adds the length-prefixed `bodies` to the topic or channel `key`, at its home if it has one.
    pub(crate) async fn enqueue_messages(
        &self,
        key: CatalogKey,
        bodies: &[u8],
    ) -> Result<(), AdminError> {
        let (hubs, state) = (self.list_reachable_hubs()?, self.brokers.get_desired_state());
        let home = state.topics.get(&key.topic).and_then(|topic| Some(topic.home?.hub));
        let hub = home.and_then(|home| hubs.iter().find(|hub| parse_ordinal(hub) == Some(home)));
        let request = AdminRequest::Enqueue { key, bodies_base64: BASE64_STANDARD.encode(bodies) };
        self.brokers.send_request(hub.unwrap_or(&hubs[0]), request).await.map(drop)
    }

    /// Applies `action` to `topic`, or to its `channel` if one is given. Every change goes through
    /// the same hub, so that one caller's changes keep their order.
    pub async fn apply_change(
        &self,
        action: Action,
        topic: &str,
        channel: Option<String>,
    ) -> Result<(), AdminError> {
        let request = AdminRequest::Change(Change { action, topic: topic.to_owned(), channel });
        self.brokers.send_request(&self.list_reachable_hubs()?[0], request).await.map(drop)
    }

    /// Excludes `node` from lookups of `topic` until the tombstone expires.
    pub(crate) fn tombstone_topic(&self, node: &Node, topic: &str) {
        self.brokers.tombstone_topic(node, topic);
    }

    /// Returns the sorted names of the hubs of all shards. Fails if a shard has no reachable leader,
    /// because a result without it would be silently incomplete.
    fn list_all_hubs(&self) -> Result<Vec<String>, AdminError> {
        let mut hubs = self.list_reachable_hubs()?;
        self.summarize_replication().check_all_served(&hubs)?;
        hubs.sort();
        Ok(hubs)
    }

    /// Returns the names of the hubs whose shard is served. Fails if there is none.
    fn list_reachable_hubs(&self) -> Result<Vec<String>, AdminError> {
        let hubs = self.brokers.list_hubs();
        if hubs.is_empty() {
            return Err(AdminError::Unavailable(
                "no hub is reachable that leads a shard".to_owned(),
            ));
        }
        Ok(hubs)
    }
}
