/// A validation error in the settings of a topic or channel.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{field}: {cause}")]
pub struct InvalidSetting {
    /// The path of the field below `spec`, such as `ordering.key`.
    pub field: String,
    /// Why the value is invalid.
    pub cause: String,
}

impl InvalidSetting {
    /// Creates an error for `field`.
    pub(crate) fn new(field: &str, cause: impl ToString) -> Self {
        Self { field: field.to_owned(), cause: cause.to_string() }
    }

    /// Fails with `cause` unless `is_valid`.
    pub(crate) fn require(is_valid: bool, field: &str, cause: &str) -> Result<(), Self> {
        is_valid.ok_or_else(|| Self::new(field, cause))
    }

    /// Fails if `count` exceeds `max_count`. `unit` names what is counted.
    pub(crate) fn require_at_most(
        max_count: usize,
        count: usize,
        field: &str,
        unit: &str,
    ) -> Result<(), Self> {
        let cause = format!("it has more than {max_count} {unit} (found {count})");
        Self::require(count <= max_count, field, &cause)
    }

    /// Fails unless `value` is from 1 to `max`.
    pub(crate) fn require_positive(max: i32, value: i32, field: &str) -> Result<(), Self> {
        let cause = format!("expected an integer from 1 to {max}, found {value}");
        Self::require((1..=max).contains(&value), field, &cause)
    }
}
