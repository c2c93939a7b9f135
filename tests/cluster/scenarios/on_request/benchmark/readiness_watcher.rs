//! Watches Topics and Channels become Ready. Repeatedly listing thousands would skew the timing.

use std::collections::HashMap;
use std::io::{BufRead, BufReader};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use nsq_cluster_tests::{BackgroundProcess, Kubectl, wait_until};
use parking_lot::Mutex;
use serde_json::Value;

/// Records when each Topic and Channel is created and becomes Ready.
pub struct ReadinessWatcher {
    timestamps: Arc<Mutex<Timestamps>>,
    _watches: [BackgroundProcess; 2],
}

#[derive(Default)]
struct Timestamps {
    created: HashMap<String, Instant>,
    ready: HashMap<String, Instant>,
}

impl ReadinessWatcher {
    /// Starts watching the namespace of `kubectl`.
    pub fn watch(kubectl: &Kubectl) -> Self {
        let timestamps = Arc::<Mutex<Timestamps>>::default();
        let start_watch = |kind| {
            let path = format!("/apis/kube-nsq.dev/v1alpha1/namespaces/{}", kubectl.namespace);
            let mut watch = kubectl.spawn(&format!("get --raw {path}/{kind}?watch=true"));
            let (events, timestamps) =
                (BufReader::new(watch.0.stdout.take().unwrap()), timestamps.clone());
            thread::spawn(move || {
                let lines = events.lines().map_while(Result::ok);
                for event in lines.filter_map(|line| serde_json::from_str::<Value>(&line).ok()) {
                    timestamps.lock().record_event(&event["object"]);
                }
            });
            watch
        };
        Self { _watches: ["topics", "channels"].map(start_watch), timestamps }
    }

    /// Waits until `count` resources are Ready. The timeout restarts whenever the count grows.
    pub fn wait_for(&self, count: usize) {
        let count_ready = || self.timestamps.lock().ready.len();
        while let ready_count = count_ready()
            && ready_count < count
        {
            wait_until("more resources are Ready", || count_ready() > ready_count);
        }
    }

    /// Returns the time from the creation of resource `name` until it became Ready.
    pub fn get_time_to_ready(&self, name: &str) -> Duration {
        let timestamps = self.timestamps.lock();
        timestamps.ready[name] - timestamps.created[name]
    }
}

impl Timestamps {
    fn record_event(&mut self, object: &Value) {
        let name = object["metadata"]["name"]
            .as_str()
            .expect("the watch returned an event without an object name");
        self.created.entry(name.to_owned()).or_insert_with(Instant::now);
        if object["status"]["conditions"][0]["status"] == "True" {
            self.ready.entry(name.to_owned()).or_insert_with(Instant::now);
        }
    }
}
