//! Parses the pod annotations that override sidecar settings.

use anyhow::{Context, anyhow, bail, ensure};
use nsq_api::keys::SIDECAR_ANNOTATION_PREFIX as PREFIX;
use nsq_api::{Quantity, Resources, SidecarSpec};
use serde_json::Value;

/// Returns `spec` with the pod's `annotations` applied. Fails on an unknown key or an invalid
/// value.
pub fn apply_overrides(spec: &SidecarSpec, annotations: &Value) -> anyhow::Result<SidecarSpec> {
    let (mut overrides, mut disk_limit) = (Resources::default(), None);
    for (key, value) in annotations.as_object().into_iter().flatten() {
        let Some(setting) = key.strip_prefix(PREFIX) else { continue };
        let field = match setting {
            "cpu-request" => &mut overrides.requests.cpu,
            "cpu-limit" => &mut overrides.limits.cpu,
            "memory-request" => &mut overrides.requests.memory,
            "memory-limit" => &mut overrides.limits.memory,
            "disk-limit" => &mut disk_limit,
            _ => bail!(
                "the annotation {key} is unknown; {PREFIX} may be followed by cpu-request, \
                 cpu-limit, memory-request, memory-limit or disk-limit"
            ),
        };
        let quantity = value.as_str().unwrap_or_default().parse::<Quantity>();
        let quantity = quantity.with_context(|| format!("the annotation {key}"))?;
        if setting.starts_with("memory-") {
            quantity.validate_memory().map_err(|error| anyhow!("the annotation {key}: {error}"))?;
        }
        *field = Some(quantity);
    }

    let Resources { requests, limits } = &overrides;
    for (name, request, limit) in
        [("cpu", &requests.cpu, &limits.cpu), ("memory", &requests.memory, &limits.memory)]
    {
        let (Some(request), Some(limit)) = (request, limit) else { continue };
        ensure!(
            request.to_f64() <= limit.to_f64(),
            "the annotation {PREFIX}{name}-request exceeds {PREFIX}{name}-limit: \
             {request} > {limit}"
        );
    }
    let disk_limit = disk_limit.unwrap_or_else(|| spec.disk_limit.clone());
    let [min, max] =
        [SidecarSpec::MIN_DISK_LIMIT, SidecarSpec::MAX_DISK_LIMIT].map(Quantity::from_static);
    ensure!(
        (min.to_bytes()..=max.to_bytes()).contains(&disk_limit.to_bytes()),
        "the annotation {PREFIX}disk-limit must be between {min} and {max}, but is {disk_limit}"
    );
    Ok(SidecarSpec { resources: overrides.with_defaults(&spec.resources), disk_limit })
}
