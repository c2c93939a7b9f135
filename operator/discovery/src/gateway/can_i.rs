//! `/can-i`, which explains a decision of [`nsq_auth::authorize`] without performing the action.

use std::sync::Arc;

use axum::Router;
use axum::http::request::Parts;
use axum::routing::get;
use nsq_api::config_map::Membership;
use nsq_api::gateway::Decision;
use nsq_auth::{Action, Principal, Resource};
use nsq_catalog::AdminError;
use nsq_http::{AdminAccess, ApiError, Params, build_json_response};
use nsq_peer::{OwnerRecords, check_rights};
use tokio::sync::watch;

use crate::owners::ClusterOwners;
use crate::registry::BrokerRegistry;

/// Creates the router of `/can-i`. A request without a [`Principal`] must satisfy `access`.
pub fn create_can_i_route(
    registry: Arc<BrokerRegistry>,
    membership: watch::Receiver<Membership>,
    access: AdminAccess,
) -> Router {
    let handler = async move |request: Parts| {
        let caller = match request.extensions.get() {
            Some(principal) => principal,
            None => access.check(&request).map(|()| &Principal::Administrator)?,
        };
        let (params, owners) = (Params::parse(&request.uri)?, registry.get_owners());
        explain_decision(caller, params, &owners, &membership.borrow())
            .map(|decision| build_json_response(&decision))
    };
    Router::new().route("/can-i", get(handler))
}

fn explain_decision(
    caller: &Principal,
    params: Params,
    owners: &ClusterOwners,
    membership: &Membership,
) -> Result<Decision, ApiError> {
    let action = match params.get("action").as_deref() {
        Some("publish") => Action::Publish,
        Some("subscribe") => Action::Subscribe,
        Some("administer") => Action::Administer,
        other => {
            let cause = format!("action: expected publish, subscribe or administer, not {other:?}");
            return Err(AdminError::Invalid(cause).into());
        }
    };
    let (topic, channel) = (params.get_valid_topic("INVALID_ARG_TOPIC")?, params.get("channel"));
    let channel = channel.as_deref().filter(|_| action != Action::Publish);
    let subject = match params.get("namespace") {
        None => caller.clone(),
        Some(namespace) => {
            // A topic's access lists are in a resource that only its own namespace can read.
            if caller.namespace() != Some(&namespace) {
                check_rights(owners, caller, Action::Administer, &topic, None).map_err(
                    |denial| {
                        ApiError::forbidden(format!(
                            "only a topic's owner may ask about another namespace; {denial}"
                        ))
                    },
                )?;
            }
            if membership.namespaces.contains(&*namespace) {
                let service_account = params.get("service_account").map(Into::into);
                Principal::Workload { namespace: namespace.into(), service_account }
            } else if membership.is_open {
                Principal::Anonymous
            } else {
                let reason =
                    format!("the namespace {namespace:?} is not in spec.members of the NsqCluster");
                return Ok(Decision { allowed: false, reason });
            }
        }
    };
    Ok(match check_rights(owners, &subject, action, &topic, channel) {
        Ok(()) => {
            let resource = Resource { topic: &topic, channel, ..Resource::default() };
            let rights = owners.find_topic_rights(&topic);
            let owner = rights.map_or("no Topic declares it".to_owned(), |rights| {
                format!("its Topic is in the namespace {}", rights.owner)
            });
            Decision {
                allowed: true,
                reason: format!("{subject} may {action} {resource}; {owner}"),
            }
        }
        Err(denial) => Decision { allowed: false, reason: denial.to_string() },
    })
}
