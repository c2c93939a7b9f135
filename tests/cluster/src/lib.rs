//! Drives kube-nsq on a real Kubernetes cluster as its users do: with kubectl, helm, producer pods
//! and the official Python client. Helpers panic on any unexpected result. See `README.md`.

mod api_client;
mod assertions;
mod brokers;
mod consumer;
mod faults;
mod kubectl;
mod process;
mod prometheus;
pub mod release;
mod runner;
mod scenario;
mod shards;
mod verifier;
mod wait;

pub use api_client::ApiClient;
pub use assertions::{assert_in_order, assert_max_pause, assert_no_duplicates};
pub use consumer::{Consumer, Delivery};
pub use faults::{CleanupGuard, inject_node_fault, run_node_action, stop_api_server};
pub use kubectl::{
    BackgroundProcess, Kubectl, Pod, PortForward, get_repository_path, read_env_var, run_helm,
};
pub use process::Process;
pub use prometheus::Prometheus;
pub use runner::RUNNER_POD;
pub use scenario::{
    DISCOVERY_SELECTOR, HUB_SELECTOR, OPERATOR_SELECTOR, Scenario, get_busybox_image,
};
pub use verifier::{Body, DeliveryVerifier};
pub use wait::{assert_holds_for, wait_for, wait_until};
