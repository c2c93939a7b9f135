//! The objects and measurements that the benchmarks share.

use std::time::Duration;

use nsq_cluster_tests::{Pod, Process, get_busybox_image};
use serde_json::{Value, json};

pub const CHANNELS_PER_TOPIC: usize = 4;

pub fn print_measurement(label: &str, value: f64, unit: &str) {
    println!("  {label:<58}{value:>9.2} {unit}");
}

pub fn build_pod(name: &str, labels: Value) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": { "name": name, "labels": labels },
        "spec": {
            "schedulerName": "nobody",
            "containers": [{ "name": "app", "image": get_busybox_image() }],
        },
    })
}

pub fn build_topic_and_channels(number: usize) -> impl Iterator<Item = Value> {
    let topic = format!("topic-{number}");
    let topic_resource = build_resource("Topic", &topic, json!({ "cluster": "main" }));
    let build_channel = move |index| {
        build_resource("Channel", &format!("{topic}-channel-{index}"), json!({ "topic": topic }))
    };
    [topic_resource].into_iter().chain((0..CHANNELS_PER_TOPIC).map(build_channel))
}

pub fn build_resource(kind: &str, name: &str, spec: Value) -> Value {
    let version = "kube-nsq.dev/v1alpha1";
    json!({ "apiVersion": version, "kind": kind, "metadata": { "name": name }, "spec": spec })
}

pub fn find_processes(pods: &[Pod]) -> Vec<Process> {
    pods.iter().map(Pod::find_process).collect()
}

pub fn sum_cpu_seconds(processes: &[Process]) -> f64 {
    processes.iter().map(|process| process.measure_usage().cpu.as_secs_f64()).sum()
}

pub fn measure_peak_mib(processes: &[Process]) -> f64 {
    let bytes =
        processes.iter().map(|process| process.measure_usage().peak_resident_bytes).max().unwrap();
    bytes as f64 / f64::from(1 << 20)
}

pub fn measure_median_ms(count: usize, measure_once: impl FnMut(usize) -> Duration) -> f64 {
    let mut times: Vec<_> = (0..count).map(measure_once).collect();
    times.sort();
    times[count / 2].as_secs_f64() * 1000.0
}
