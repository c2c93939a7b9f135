//! HTTP queries to a scenario's brokers and discovery pods.

use std::net::SocketAddr;

use nsq_broker_tests::HttpClient;
use serde_json::Value;

use crate::{Pod, Scenario, wait_for};

impl Scenario {
    /// Returns an unauthenticated client of the lookup Service.
    pub fn create_lookup_client(&self) -> HttpClient {
        HttpClient::new(self.get_service_address("main-lookup", 4161))
    }

    /// Returns a client of `address` that sends the cluster's admin token.
    pub fn create_admin_client(&self, address: SocketAddr) -> HttpClient {
        let token = self.read_secret("main-admin", "token");
        HttpClient::new(address).with_header("Authorization", &format!("Bearer {token}"))
    }

    /// Waits until every discovery pod lists exactly `count` brokers for `orders`.
    #[track_caller]
    pub fn wait_until_listed(&self, count: usize) {
        for discovery in self.wait_for_pods(crate::DISCOVERY_SELECTOR, 2) {
            wait_for(|| {
                let listed = discovery.list_brokers("orders");
                (listed.len() == count)
                    .then_some(())
                    .ok_or(format!("expected {count} brokers, but lookup lists {listed:?}"))
            });
        }
    }
}

impl Pod {
    /// Returns the value of `series`, a name with its labels, at `/metrics` on `port`.
    pub fn get_metric(&self, port: u16, series: &str) -> Option<u64> {
        let page = HttpClient::new(self.address(port)).get("/metrics").assert_ok().body;
        page.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
    }

    /// Returns an unauthenticated client of this broker's HTTP API.
    pub fn create_http_client(&self) -> HttpClient {
        HttpClient::new(self.address(4151))
    }

    /// Returns the names of the brokers that this discovery pod lists for `topic`.
    pub fn list_brokers(&self, topic: &str) -> Vec<String> {
        let response =
            HttpClient::new(self.address(4161)).get(&format!("/lookup?topic={topic}")).json();
        let producers = response["producers"].as_array().into_iter().flatten();
        producers.map(|producer| producer["hostname"].as_str().unwrap().to_owned()).collect()
    }

    /// Returns the entry of topic `name` in this broker's `/stats`, or null.
    pub fn get_topic_stats(&self, name: &str) -> Value {
        find_by_name(
            &self.create_http_client().get("/stats?format=json").assert_ok().json()["topics"],
            "topic_name",
            name,
        )
    }

    /// Returns the `/stats` entry of channel `name` of the topic `orders`, or null.
    pub fn get_channel_stats(&self, name: &str) -> Value {
        find_by_name(&self.get_topic_stats("orders")["channels"], "channel_name", name)
    }

    /// Counts this broker's pynsq consumers of `channel` whose RDY count is not zero.
    pub fn count_ready_consumers(&self, channel: &str) -> usize {
        self.count_ready_topic_consumers("orders", channel)
    }

    /// Like [`Self::count_ready_consumers`], for a channel of any `topic`.
    pub fn count_ready_topic_consumers(&self, topic: &str, channel: &str) -> usize {
        let channel =
            find_by_name(&self.get_topic_stats(topic)["channels"], "channel_name", channel);
        let clients = channel["clients"].as_array().into_iter().flatten();
        let is_pynsq = |client: &&Value| {
            client["user_agent"].as_str().is_some_and(|user_agent| user_agent.starts_with("pynsq"))
        };
        clients.filter(is_pynsq).filter(|client| client["ready_count"] != 0).count()
    }
}

fn find_by_name(list: &Value, key: &str, name: &str) -> Value {
    list.as_array()
        .into_iter()
        .flatten()
        .find(|item| item[key] == name)
        .cloned()
        .unwrap_or_default()
}
