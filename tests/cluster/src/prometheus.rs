//! Runs Prometheus with the shipped scrape configuration and alert rules.

use std::fs;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::Command;

use nsq_broker_tests::HttpClient;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::kubectl::{BackgroundProcess, read_env_var};
use crate::{Kubectl, get_repository_path, wait_until};

/// A Prometheus process, which is killed on drop.
pub struct Prometheus {
    _process: BackgroundProcess,
    address: SocketAddr,
    _directory: TempDir,
}

impl Prometheus {
    /// Scrapes a scenario's namespace and the operator's, every second.
    pub fn start(scenario: &Kubectl) -> Self {
        let scrape_config =
            fs::read_to_string(get_repository_path("deploy/monitoring/prometheus.yaml"));
        let discovery = json!({
            "role": "pod",
            "kubeconfig_file": read_env_var("NSQ_TEST_KUBECONFIG"),
            "namespaces": { "names": [scenario.namespace, Kubectl::for_operator().namespace] },
        });
        let config = format!(
            "global: {{scrape_interval: 1s, evaluation_interval: 1s}}\nrule_files: {}\n{}",
            json!([get_repository_path("charts/kube-nsq/files/alerts.yaml")]),
            scrape_config
                .unwrap()
                .replace("role: pod", &discovery.to_string())
                .replace("scrape_interval: 15s", "scrape_interval: 1s"),
        );
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join("prometheus.yml"), config).unwrap();
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let process = Command::new("prometheus")
            .args([&format!("--web.listen-address={address}"), "--log.level=warn"])
            .current_dir(&directory)
            .spawn()
            .map(BackgroundProcess)
            .expect("cannot start prometheus");
        let prometheus = Self { _process: process, address, _directory: directory };
        wait_until("Prometheus is ready", || {
            TcpStream::connect(address).is_ok()
                && HttpClient::new(address).get("/-/ready").status == 200
        });
        prometheus
    }

    /// Runs an instant query and returns the labels and value of each series.
    #[track_caller]
    pub fn query(&self, query: &str) -> Vec<(Value, f64)> {
        let query: String = form_urlencoded::byte_serialize(query.as_bytes()).collect();
        let reply = HttpClient::new(self.address)
            .get(&format!("/api/v1/query?query={query}"))
            .assert_ok()
            .json();
        let parse_sample = |series: &Value| {
            (series["metric"].clone(), series["value"][1].as_str().unwrap().parse().unwrap())
        };
        reply["data"]["result"].as_array().unwrap().iter().map(parse_sample).collect()
    }
}
