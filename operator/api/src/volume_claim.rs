//! Reads the sizes of a PersistentVolumeClaim.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use k8s_openapi::apimachinery::pkg::api::resource;

use crate::Quantity;

/// Returns the size that `claim` requests.
pub fn read_request(claim: &PersistentVolumeClaim) -> Option<Quantity> {
    read_storage(claim.spec.as_ref()?.resources.as_ref()?.requests.as_ref())
}

/// Returns the size of the volume of `claim`, or `None` while it is unbound.
pub fn read_capacity(claim: &PersistentVolumeClaim) -> Option<Quantity> {
    read_storage(claim.status.as_ref()?.capacity.as_ref())
}

/// Returns the entry `storage` of `resources`. Elastic file systems report sizes such as 8Ei, for
/// which the result is `None`.
pub fn read_storage(resources: Option<&BTreeMap<String, resource::Quantity>>) -> Option<Quantity> {
    resources?.get("storage")?.0.parse().ok()
}
