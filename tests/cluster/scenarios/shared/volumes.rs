//! Growth of the hubs' volumes.

use nsq_cluster_tests::{CleanupGuard, HUB_SELECTOR, Pod, Scenario, get_busybox_image, wait_for};
use serde_json::{Value, json};

use crate::failover_load::FailoverLoad;
use crate::load::CHANNELS;

const CLUSTER: &str = "nsqcluster/main";
const VOLUME_DIRECTORY: &str = "/var/lib/volumes";

/// Creates a StorageClass without a provisioner, which is named after the namespace. The guard
/// deletes it and its volumes.
fn create_class(scenario: &Scenario, allows_expansion: bool) -> CleanupGuard<impl FnMut()> {
    let name = &scenario.namespace;
    let class = json!({
        "apiVersion": "storage.k8s.io/v1",
        "kind": "StorageClass",
        "metadata": { "name": name, "labels": { "scenario": name } },
        "provisioner": "kubernetes.io/no-provisioner",
        "volumeBindingMode": "WaitForFirstConsumer",
        "allowVolumeExpansion": allows_expansion,
    });
    scenario.apply(&class.to_string());
    CleanupGuard(move || {
        _ = scenario
            .try_run(&format!("delete storageclass,pv -l scenario={name} --wait=false"), "");
    })
}

/// Creates `count` local volumes of that class on the first node.
fn create_volumes(scenario: &Scenario, count: usize, size: &str) {
    let (class, node) = (&scenario.namespace, scenario.list("nodes")[0]["metadata"]["name"].take());
    let names =
        Vec::from_iter((0..count).map(|index| format!("{class}-{size}-{index}").to_lowercase()));
    let container = json!({
        "name": "mkdir",
        "image": get_busybox_image(),
        "command": ["mkdir"],
        "args": names,
        "workingDir": VOLUME_DIRECTORY,
        "volumeMounts": [{ "name": "volumes", "mountPath": VOLUME_DIRECTORY }],
    });
    let host_path = json!({ "path": VOLUME_DIRECTORY, "type": "DirectoryOrCreate" });
    scenario.start_job(json!({
        "metadata": { "labels": { "app": names[0] } },
        "spec": {
            "nodeName": node,
            "containers": [container],
            "volumes": [{ "name": "volumes", "hostPath": host_path }],
        },
    }));
    scenario.wait(&format!("job/{}", names[0]), "condition=Complete");
    for name in names {
        let node_term =
            json!({ "key": "kubernetes.io/hostname", "operator": "In", "values": [node] });
        let volume = json!({
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": { "name": name, "labels": { "scenario": class } },
            "spec": {
                "storageClassName": class,
                "capacity": { "storage": size },
                "accessModes": ["ReadWriteOnce"],
                "local": { "path": format!("{VOLUME_DIRECTORY}/{name}") },
                "nodeAffinity": { "required": { "nodeSelectorTerms": [{ "matchExpressions": [node_term] }] } },
            },
        });
        scenario.apply(&volume.to_string());
    }
}

fn start_cluster(scenario: &Scenario, hub_count: usize) {
    create_volumes(scenario, hub_count, "128Mi");
    let storage = json!({ "size": "128Mi", "storageClassName": scenario.namespace });
    let spec = json!({ "hubs": { "replicas": hub_count, "storage": storage } });
    scenario.start_cluster(&spec.to_string(), CHANNELS);
}

fn set_size(scenario: &Scenario, size: &str) -> Result<String, String> {
    let patch = json!({ "spec": { "hubs": { "storage": { "size": size } } } });
    scenario.try_run(&format!("patch {CLUSTER} --type=merge -p {patch}"), "")
}

/// Waits until the disk limit of each of `hubs` is 90% of `volume_mib`.
#[track_caller]
fn wait_for_disk_limit(hubs: &[Pod], volume_mib: u64) {
    for hub in hubs {
        wait_for(|| {
            let limit = hub.get_metric(4151, "nsq_disk_limit_bytes");
            (limit == Some((volume_mib << 20) / 10 * 9))
                .then_some(())
                .ok_or(format!("{} has the disk limit {limit:?}", hub.name))
        });
    }
}

fn list_claim_fields(scenario: &Scenario, pointer: &str) -> Vec<Value> {
    scenario.list("pvc").iter().map(|claim| claim.pointer(pointer).unwrap().clone()).collect()
}

#[test]
#[ignore = "needs a cluster"]
fn long_volumes_are_replaced_under_load_without_losing_the_backlog() {
    let scenario = Scenario::new();
    let _class = create_class(&scenario, false);
    start_cluster(&scenario, 2);
    let load = FailoverLoad::start(&scenario, &scenario.wait_for_pods(HUB_SELECTOR, 2));
    let old_uids = list_claim_fields(&scenario, "/metadata/uid");

    set_size(&scenario, "256Mi").unwrap();
    let message = scenario.wait_for_reason(CLUSTER, "Stalled", "ResizeBlocked");
    assert!(message.contains("no free PersistentVolume of at least 256Mi"), "{message}");
    assert_eq!(list_claim_fields(&scenario, "/metadata/uid"), old_uids);
    wait_for_disk_limit(&scenario.wait_for_pods(HUB_SELECTOR, 2), 128);
    let template_size = "/spec/volumeClaimTemplates/0/spec/resources/requests/storage";
    scenario.wait_for_field("statefulset/main-hub", template_size, "256Mi");
    scenario.wait_for_field(CLUSTER, "/status/minStorageSize", "128Mi");
    assert!(set_size(&scenario, "100Mi").unwrap_err().contains("a volume cannot shrink"));
    set_size(&scenario, "200Mi").expect("an incomplete growth can be lowered");

    create_volumes(&scenario, 2, "200Mi");
    scenario.wait_for_reason(CLUSTER, "Provisioned", "Provisioned");
    scenario.wait_for_reason(CLUSTER, "Ready", "Available");
    assert_eq!(list_claim_fields(&scenario, "/status/capacity/storage"), ["200Mi"; 2]);
    wait_for_disk_limit(&scenario.wait_for_pods(HUB_SELECTOR, 2), 200);
    let events = scenario.run("get events --field-selector reason=ReplacingVolume");
    assert!(events.contains("main-hub-0") && events.contains("main-hub-1"), "{events}");
    assert!(set_size(&scenario, "128Mi").unwrap_err().contains("a volume cannot shrink"));
    load.wait_for_progress();
    load.assert_no_error_or_loss(0);
}

/// The test does the work of the storage driver.
#[test]
#[ignore = "needs a cluster"]
fn claim_is_expanded_and_the_disk_limit_follows_its_capacity() {
    let scenario = Scenario::new();
    let _class = create_class(&scenario, true);
    start_cluster(&scenario, 1);
    let claim = "pvc/nsq-data-main-hub-0";
    let hub = scenario.wait_for_pods(HUB_SELECTOR, 1).remove(0);
    scenario.verifier.publish(hub.address(4150), "backlog", 1000);

    set_size(&scenario, "256Mi").unwrap();
    scenario.wait_for_field(claim, "/spec/resources/requests/storage", "256Mi");
    scenario.wait_for_reason(CLUSTER, "Ready", "Expanding");
    let hubs = scenario.wait_for_pods(HUB_SELECTOR, 1);
    wait_for_disk_limit(&hubs, 128);

    let volume = format!("pv/{}", scenario.get(claim)["spec"]["volumeName"].as_str().unwrap());
    scenario.patch(&volume, "spec: {capacity: {storage: 256Mi}}");
    scenario
        .patch(&format!("{claim} --subresource=status"), "status: {capacity: {storage: 256Mi}}");
    scenario.wait_for_reason(CLUSTER, "Ready", "Available");
    wait_for_disk_limit(&hubs, 256);
    scenario.start_consumer("billing", "").wait_for_all(&scenario.verifier);
}
