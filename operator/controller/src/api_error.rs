//! Converts the errors of Kubernetes API requests.

#[derive(Debug, thiserror::Error)]
#[error("write conflict: the object was modified after it was read")]
struct ConflictError;

/// Reduces an API error to the API server's message, which is shown in conditions.
pub fn convert_api_error(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) if status.is_conflict() => ConflictError.into(),
        kube::Error::Api(status) => anyhow::anyhow!(status.message),
        other => other.into(),
    }
}

/// Whether a write failed because it was based on a stale object. The next reconcile retries it
/// with the current one.
pub fn is_conflict(error: &anyhow::Error) -> bool {
    error.is::<ConflictError>()
}

#[cfg(test)]
pub fn create_conflict_error() -> anyhow::Error {
    ConflictError.into()
}
