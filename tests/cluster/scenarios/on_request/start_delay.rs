//! Measures how long the sidecar delays the start of a pod's first container.

use std::net::TcpListener;
use std::time::Instant;

use nsq_cluster_tests::{Scenario, get_busybox_image, wait_for};
use serde_json::{Value, json};

const SAMPLE_COUNT: usize = 7;

#[test]
#[ignore = "needs a cluster"]
fn measure_start_delay() {
    let scenario =
        Scenario::exclusive().start("{hubs: {replicas: 1}, discovery: {replicas: 1}}", &[]);
    let listener = TcpListener::bind((scenario.verifier.address.ip(), 0)).unwrap();
    let address = listener.local_addr().unwrap();
    let (sender, connect_times) = std::sync::mpsc::channel();
    std::thread::spawn(move || listener.incoming().try_for_each(|_| sender.send(Instant::now())));

    let command = ["nc".to_owned(), address.ip().to_string(), address.port().to_string()];
    let container = json!({ "name": "app", "image": get_busybox_image(), "command": command });
    let plain = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": { "generateName": "app-" },
        "spec": { "restartPolicy": "Never", "containers": [container] },
    });
    let mut joined = plain.clone();
    joined["metadata"]["labels"] = json!({ "kube-nsq.dev/cluster": "main" });
    let injected =
        scenario.run_with_input("create --dry-run=server -o json -f -", &joined.to_string());
    let mut probed: Value = serde_json::from_str(&injected).unwrap();
    probed["metadata"] = joined["metadata"].clone();
    let sidecar = &mut probed["spec"]["initContainers"][0];
    sidecar["lifecycle"] = Value::Null;
    sidecar["startupProbe"] = json!({
        "httpGet": { "path": "/info", "port": 4151 }, "periodSeconds": 1, "failureThreshold": 300,
    });

    let mut variants = [("no sidecar", plain), ("sidecar", joined), ("startup probe", probed)]
        .map(|(name, pod)| (name, pod.to_string(), Vec::new()));
    for _ in 0..SAMPLE_COUNT {
        for (_, pod, delays) in &mut variants {
            let name = scenario.run_with_input("create -o name -f -", pod);
            let create_time = Instant::now();
            let connect_time =
                wait_for(|| connect_times.try_recv().map_err(|error| error.to_string()));
            delays.push(connect_time - create_time);
            scenario.wait(name.trim(), "jsonpath={.status.phase}=Succeeded");
        }
    }
    for (name, _, mut delays) in variants {
        delays.sort();
        let (min, median) = (delays[0], delays[SAMPLE_COUNT / 2]);
        println!("from creation to the app's start, {name}: min {min:.2?}, median {median:.2?}");
    }
}
