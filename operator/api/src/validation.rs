//! The CEL rules in the CRDs' schemas.

use kube::core::Rule;
use schemars::Schema;

/// Returns a CEL expression for the seconds of the duration in `field`, which has one unit. CEL's
/// own durations have no days.
pub fn format_seconds(field: &str) -> String {
    let (text, unit_seconds) =
        (format!("self.{field}"), "{'s': 1, 'm': 60, 'h': 3600, 'd': 86400}");
    format!("int({text}.find('[0-9]+')) * {unit_seconds}[{text}.find('[smhd]')]")
}

/// Requires the duration in `field` to be at most a year.
pub fn require_at_most_a_year(field: &str) -> Rule {
    Rule::new(format!("{} <= 366 * 86400", format_seconds(field)))
        .message(format!("{field} must be at most 366d").as_str())
}

/// Forbids setting, changing or unsetting `field` after creation.
pub fn require_immutable(field: &str) -> Rule {
    Rule::new(format!(
        "has(self.{field}) == has(oldSelf.{field}) && \
         (!has(self.{field}) || self.{field} == oldSelf.{field})"
    ))
    .message(format!("{field} cannot be changed").as_str())
}

/// Limits `metadata.name` to NSQ's maximum name length, unless `spec.{field}` overrides it.
pub fn require_valid_name_length(field: &str) -> Rule {
    Rule::new(format!("has(self.spec.{field}) || size(self.metadata.name) <= 64")).message(
        format!("NSQ names have at most 64 characters; shorten metadata.name or set spec.{field}")
            .as_str(),
    )
}

/// Requires the quantity in `field`, if set, to be in `min..=max`.
pub fn require_range(field: &str, min: &str, max: &str) -> Rule {
    let quantity = format!("quantity(string(self.{field}))");
    Rule::new(format!(
        "!has(self.{field}) || !{quantity}.isLessThan(quantity('{min}')) && \
         !{quantity}.isGreaterThan(quantity('{max}'))"
    ))
    .message(format!("{field} must be between {min} and {max}").as_str())
}

/// Forbids decreasing the quantity in `field`.
pub fn forbid_decrease(field: &str) -> Rule {
    Rule::new(format!(
        "!quantity(string(self.{field})).isLessThan(quantity(string(oldSelf.{field})))"
    ))
    .message(format!("{field} cannot be lowered, since brokers may hold larger messages").as_str())
}

/// Forbids decreasing an NsqCluster's `storage.size`, except to end a growth that is incomplete.
pub fn forbid_volume_shrinking() -> Rule {
    let format_is_at_least = |minimum: &str| {
        format!(
            "!quantity(string(self.spec.hubs.storage.size))\
             .isLessThan(quantity(string(oldSelf.{minimum})))"
        )
    };
    Rule::new(format!(
        "{} || has(oldSelf.status) && has(oldSelf.status.minStorageSize) && {}",
        format_is_at_least("spec.hubs.storage.size"),
        format_is_at_least("status.minStorageSize")
    ))
    .message(
        "spec.hubs.storage.size cannot be lowered, since a volume cannot shrink; lower \
         spec.hubs.diskLimit instead. An incomplete growth can return to status.minStorageSize",
    )
}

/// Adds validation to a label selector's schema. Kubernetes validates selectors only in built-in
/// kinds.
pub fn add_selector_validation(schema: &mut Schema) {
    let rule = Rule::new(
        "self.all(term, term.operator in ['In', 'NotIn'] ? has(term.values) : \
         term.operator in ['Exists', 'DoesNotExist'])",
    )
    .message("operator must be In or NotIn, with values, or Exists or DoesNotExist");
    if let Some(expressions) = schema.pointer_mut("/properties/matchExpressions") {
        expressions["maxItems"] = 32.into();
        expressions["x-kubernetes-validations"] = serde_json::json!([rule]);
    }
}

/// Requires the request for the resource `name` to be at most its limit.
pub fn require_request_within_limit(name: &str) -> Rule {
    let (request, limit) = (format!("self.requests.{name}"), format!("self.limits.{name}"));
    Rule::new(format!(
        "!has({request}) || !has({limit}) || \
         quantity(string({request})).compareTo(quantity(string({limit}))) <= 0"
    ))
    .message(format!("the {name} request must not exceed its limit").as_str())
}
