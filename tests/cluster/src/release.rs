//! The Helm release of the operator.

use crate::{Kubectl, OPERATOR_SELECTOR, get_repository_path, run_helm};

/// Returns the path of the repository's chart.
pub fn get_chart_path() -> String {
    get_repository_path("charts/kube-nsq").display().to_string()
}

/// Installs or upgrades the release, with `values` as YAML.
pub fn install(chart: &str, values: &str) {
    run_helm(&["upgrade", "--install", "kube-nsq", chart, "--values=-", "--wait"], values);
    Kubectl::for_operator().wait_for_pods(OPERATOR_SELECTOR, 2);
}

/// Returns the user-supplied values of the installed release as YAML.
pub fn get_current_values() -> String {
    run_helm(&["get", "values", "kube-nsq", "--output=yaml"], "")
}
