//! Verifies a user's credential against the objects of their namespace.

use k8s_openapi::api::core::v1::Service;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::api::{DeleteParams, Preconditions};
use kube::{Api, Client, ResourceExt};
use nsq_api::AccessTicket;
use nsq_api::config_map::Membership;
use nsq_api::gateway::Credential;
use nsq_api::names::ClusterId;
use nsq_auth::Principal;
use nsq_catalog::AdminError;
use nsq_http::ApiError;
use tokio::sync::{Semaphore, watch};

/// nsqctl redeems a ticket at once. This allows for the difference between two nodes' clocks.
const TICKET_LIFETIME: SignedDuration = SignedDuration::from_mins(2);

/// Any client can cause these API requests, which must not delay those for the shards' records.
const MAX_CONCURRENT_VERIFICATIONS: usize = 4;

/// An authenticated user.
#[derive(Clone)]
pub struct Caller {
    /// The namespace's administrator, whose rights also determine what a viewer sees.
    pub principal: Principal,
    /// `false` if the user may only read statistics.
    pub is_editor: bool,
}

/// Authenticates the users of a cluster's member namespaces.
pub struct Authenticator {
    client: Client,
    id: ClusterId,
    membership: watch::Receiver<Membership>,
    permits: Semaphore,
}

impl Authenticator {
    /// Creates an authenticator for the cluster `id`.
    pub fn new(client: Client, id: ClusterId, membership: watch::Receiver<Membership>) -> Self {
        Self { client, id, membership, permits: Semaphore::new(MAX_CONCURRENT_VERIFICATIONS) }
    }

    /// Returns the user of `namespace` who has `credential`. It consumes a ticket.
    pub async fn authenticate(
        &self,
        namespace: &str,
        credential: &Credential,
    ) -> Result<Caller, ApiError> {
        // This also validates `namespace`, which becomes part of a request path.
        if namespace == self.id.namespace
            || !self.membership.borrow().namespaces.contains(namespace)
        {
            let cause =
                format!("{namespace:?} is not a member namespace of NsqCluster {}", self.id);
            return Err(ApiError::forbidden(cause));
        }
        let _permit = self.permits.acquire().await;
        let user = match credential {
            Credential::ServiceUid(uid) => {
                self.verify_service_uid(namespace, uid).await.map(|()| None)
            }
            Credential::TicketSecret(secret) => {
                self.redeem_ticket(namespace, secret).await.map(Some)
            }
        }?;
        let is_editor = user.is_some();
        let principal = Principal::NamespaceAdministrator { namespace: namespace.to_owned(), user };
        Ok(Caller { principal, is_editor })
    }

    async fn verify_service_uid(&self, namespace: &str, uid: &str) -> Result<(), ApiError> {
        let services = Api::<Service>::namespaced(self.client.clone(), namespace);
        let service =
            services.get(&self.id.sidecars_name(namespace)).await.map_err(convert_error)?;
        (service.uid().as_deref() == Some(uid)).then_some(()).ok_or_else(create_credential_error)
    }

    /// Deletes the ticket of `secret`, and returns its user.
    async fn redeem_ticket(&self, namespace: &str, secret: &str) -> Result<String, ApiError> {
        let tickets = Api::<AccessTicket>::namespaced(self.client.clone(), namespace);
        let name = AccessTicket::derive_name(secret, &self.id);
        let ticket = tickets.get(&name).await.map_err(convert_error)?;
        let preconditions = Preconditions { uid: ticket.uid(), resource_version: None };
        let params = DeleteParams::default().preconditions(preconditions);
        tickets.delete(&name, &params).await.map_err(convert_error)?;
        match is_redeemable(&ticket, Timestamp::now()) {
            true => Ok(ticket.spec.user),
            false => Err(create_credential_error()),
        }
    }
}

/// A finalizer makes a ticket outlive its deletion, and so its first use.
fn is_redeemable(ticket: &AccessTicket, now: Timestamp) -> bool {
    ticket.metadata.deletion_timestamp.is_none()
        && ticket
            .creation_timestamp()
            .is_some_and(|time| now.duration_since(time.0) < TICKET_LIFETIME)
}

fn convert_error(error: kube::Error) -> ApiError {
    if matches!(&error, kube::Error::Api(status) if status.is_not_found()) {
        return create_credential_error();
    }
    tracing::warn!(%error, "cannot verify a credential");
    AdminError::Unavailable("discovery cannot verify the credential; its log has the cause".into())
        .into()
}

fn create_credential_error() -> ApiError {
    ApiError::forbidden("the credential is unknown, used or expired")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn expired_and_deleted_tickets_are_not_redeemable() {
        let now = "2030-01-01T00:10:00Z".parse().unwrap();
        for (creation_time, deletion_time, expected) in [
            ("2030-01-01T00:09:00Z", None, true),
            ("2030-01-01T00:08:00Z", None, false),
            ("2030-01-01T00:09:00Z", Some("2030-01-01T00:09:01Z"), false),
        ] {
            let metadata =
                json!({ "creationTimestamp": creation_time, "deletionTimestamp": deletion_time });
            let ticket = json!({ "metadata": metadata, "spec": { "user": "alice" } });
            assert_eq!(is_redeemable(&serde_json::from_value(ticket).unwrap(), now), expected);
        }
    }
}
