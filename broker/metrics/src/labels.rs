use crate::text::push_escaped;

/// The label pairs of a series, escaped and joined once for all the metrics that have them.
#[derive(Default)]
pub struct Labels(String);

impl Labels {
    /// Encodes the pairs of `names` and `values`.
    pub fn new<const N: usize>(names: [&str; N], values: [&str; N]) -> Self {
        let len = names.iter().chain(&values).map(|part| part.len() + 2).sum();
        let mut labels = Self(String::with_capacity(len));
        labels.set_pairs(names, values);
        labels
    }

    /// Replaces the pairs, and reuses their allocation.
    pub(crate) fn set_pairs<const N: usize>(&mut self, names: [&str; N], values: [&str; N]) {
        self.0.clear();
        for (index, (name, value)) in names.into_iter().zip(values).enumerate() {
            self.0.extend([if index == 0 { "" } else { "," }, name, "=\""]);
            push_escaped(&mut self.0, value, true);
            self.0.push('"');
        }
    }

    /// The pairs, separated by commas and without braces.
    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }
}
