//! Applies the objects that a cluster needs in each of its namespaces.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use k8s_openapi::api::core::v1::ObjectReference;
use kube::Api;
use kube::api::PostParams;
use nsq_api::names::ClusterId;
use nsq_net::Role;
use parking_lot::Mutex;

use super::manifests::ManifestBuilder;
use super::objects::ObjectWriter;
use super::{Context, secrets};
use crate::api_error::{convert_api_error, is_conflict};
use crate::decisions::conditions::Reason;
use crate::decisions::observed_state::ObservedState;
use crate::pki::CertificateAuthority;

/// No watch reports the end of a quota or a policy that rejects an object.
const RETRY_DELAY: Duration = Duration::from_secs(15);

/// Applies the member objects of one cluster.
#[derive(Default)]
pub struct MemberReconciler {
    /// The previous reconcile's [`ObservedState::member_errors`], each of which has had its Event.
    reported_errors: Mutex<BTreeMap<String, String>>,
}

impl MemberReconciler {
    /// Applies the objects in `namespaces`. Then it reports each new error of a member.
    pub async fn reconcile(
        &self,
        context: &Context,
        writer: &ObjectWriter<'_>,
        manifests: &ManifestBuilder<'_>,
        authority: Option<&CertificateAuthority>,
        namespaces: &BTreeSet<String>,
        observed: &mut ObservedState,
    ) {
        let (id, installation) = (ClusterId::from_cluster(writer.cluster()), &context.installation);
        for namespace in namespaces {
            let mut errors = Vec::new();
            if let Some(authority) = authority {
                let role = Role::Sidecar;
                let result = secrets::reconcile_link_credentials(
                    writer,
                    installation,
                    authority,
                    role,
                    namespace,
                );
                errors.extend(result.await.err());
            }
            for object in manifests.build_member_objects(namespace) {
                errors.extend(writer.apply(object).await.err());
            }
            errors.into_iter().for_each(|error| record_error(&id, namespace, error, observed));
        }
        let reported =
            std::mem::replace(&mut *self.reported_errors.lock(), observed.member_errors.clone());
        for (namespace, cause) in &observed.member_errors {
            if reported.get(namespace) != Some(cause) {
                report_error(context, &id, namespace, cause).await;
            }
        }
    }
}

/// Records the `error` of an object in `namespace`. A tenant controls what its namespace admits, so
/// only an error in the cluster's own namespace fails the cluster.
pub fn record_error(
    id: &ClusterId,
    namespace: &str,
    error: anyhow::Error,
    observed: &mut ObservedState,
) {
    if namespace == id.namespace {
        return observed.errors.push(error);
    }
    observed.requeue_delays.push(RETRY_DELAY);
    if !is_conflict(&error) {
        let cause = nsq_flags::format_error_chain(error.as_ref());
        observed.member_errors.entry(namespace.to_owned()).or_insert(cause);
    }
}

/// Creates an Event in `namespace`, whose users may be unable to read the NsqCluster.
async fn report_error(context: &Context, id: &ClusterId, namespace: &str, cause: &str) {
    let note =
        format!("the pods of namespace {namespace} may be unable to use NsqCluster {id}: {cause}");
    tracing::warn!("{note}");
    let mut event = context.status_writer.build_event(Reason::MemberBlocked.as_str(), &note, true);
    event.regarding = Some(ObjectReference {
        api_version: Some("v1".to_owned()),
        kind: Some("Namespace".to_owned()),
        name: Some(namespace.to_owned()),
        namespace: Some(namespace.to_owned()),
        ..ObjectReference::default()
    });
    let events = Api::namespaced(context.client.clone(), namespace);
    if let Err(error) = events.create(&PostParams::default(), &event).await {
        tracing::warn!(error = %convert_api_error(error), namespace, "cannot create an Event");
    }
}
