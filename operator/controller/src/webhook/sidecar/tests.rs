use super::*;

fn inject(mut pod: Value) -> anyhow::Result<Value> {
    let parse_yaml = |yaml| serde_yaml::from_str::<Value>(yaml).unwrap();
    let cluster =
        parse_yaml("{metadata: {name: main, namespace: shop}, spec: {defaultAcks: Replicated}}");
    let topics = parse_yaml(
        "- {metadata: {name: a}, spec: {cluster: main, acks: Hub, topicName: Pay_ments}}\n\
         - {metadata: {name: b}, spec: {cluster: main}}\n\
         - {metadata: {name: f}, spec: {cluster: main, acks: Local, topicName: b}}\n\
         - {metadata: {name: e}, spec: {cluster: main, acks: Local}}\n\
         - {metadata: {name: d}, spec: {cluster: main, acks: Fsync}}\n\
         - {metadata: {name: c}, spec: {cluster: other, acks: Fsync}}",
    );
    let topics: Vec<_> = serde_json::from_value(topics).unwrap();
    let cluster = serde_json::from_value(cluster).unwrap();
    SidecarInjector::new(&Installation::example(), &cluster, &topics, &ResourcePolicy::default())
        .inject(&mut pod, "shop")?;
    Ok(pod)
}

fn create_pod(annotations: Value, spec: Value) -> Value {
    let mut pod = json!({
        "metadata": { "labels": { keys::CLUSTER_LABEL: "main" }, "annotations": annotations },
        "spec": { "initContainers": [{ "name": "setup" }], "containers": [{ "name": "app" }] },
    });
    json_patch::merge(&mut pod["spec"], &spec);
    pod
}

fn build_sidecar(spec: Value) -> Value {
    inject(create_pod(json!({}), spec)).unwrap()["spec"]["initContainers"][0].take()
}

fn get_flag_values(sidecar: &Value, prefix: &str) -> Vec<String> {
    iter_array(&sidecar["args"])
        .filter_map(|arg| Some(arg.as_str()?.strip_prefix(prefix)?.to_owned()))
        .collect()
}

#[test]
fn injection_is_idempotent() {
    let injected =
        inject(create_pod(json!({}), json!({ "imagePullSecrets": [{ "name": "pull" }] }))).unwrap();
    assert_eq!(injected["spec"]["initContainers"][0]["name"], BROKER_CONTAINER);
    assert_eq!(injected["spec"]["imagePullSecrets"], json!([{ "name": "pull" }]));
    assert_eq!(inject(injected.clone()).unwrap(), injected);
}

#[test]
fn acks_flags_list_the_clusters_non_default_topics() {
    let sidecar = build_sidecar(json!({}));
    assert_eq!(get_flag_values(&sidecar, "--default-acks="), ["Replicated"]);
    assert_eq!(get_flag_values(&sidecar, "--acks="), ["Pay_ments=Hub", "d=Fsync", "e=Local"]);
}

#[test]
fn sidecar_gets_the_identity_of_its_pod() {
    let sidecar = build_sidecar(json!({}));
    assert_eq!(get_flag_values(&sidecar, "--pod-identity="), ["shop/$(POD_SERVICE_ACCOUNT)"]);
    let expected = build_field_env("POD_SERVICE_ACCOUNT", "spec.serviceAccountName");
    assert!(iter_array(&sidecar["env"]).any(|variable| *variable == expected));
}

#[test]
fn sidecar_is_the_first_init_container_after_a_mesh_proxy() {
    let create_native_sidecar = |name| json!({ "name": name, "restartPolicy": "Always" });
    let create_init = |name| json!({ "name": name });
    for (others, index) in [
        (json!([create_native_sidecar("logs"), create_init("setup")]), 0),
        (json!([create_init("istio-init"), create_init("setup")]), 0),
        (
            json!([
                create_init("istio-init"),
                create_native_sidecar("istio-proxy"),
                create_init("setup")
            ]),
            2,
        ),
        (json!([create_native_sidecar("linkerd-proxy"), create_native_sidecar("logs")]), 1),
    ] {
        let pod = inject(create_pod(json!({}), json!({ "initContainers": others }))).unwrap();
        assert_eq!(pod["spec"]["initContainers"][index]["name"], BROKER_CONTAINER, "{others}");
    }
}

#[test]
fn pod_level_resources_replace_the_defaults() {
    let shared = json!({ "resources": { "limits": { "memory": "100Mi" } } });
    assert_eq!(
        build_sidecar(shared)["resources"],
        json!({ "requests": { "cpu": "10m" }, "limits": {} })
    );
}

#[test]
fn drain_timeout_is_shorter_than_the_grace_period() {
    for (grace_seconds, drain) in
        [(json!(null), "28000ms"), (json!(120), "118000ms"), (json!(0), "1500ms")]
    {
        let sidecar = build_sidecar(json!({ "terminationGracePeriodSeconds": grace_seconds }));
        assert_eq!(get_flag_values(&sidecar, "--drain-timeout="), [drain]);
    }
}

#[test]
fn volume_is_added_to_the_ephemeral_storage_limit() {
    let get_limit = |spec| build_sidecar(spec)["resources"]["limits"]["ephemeral-storage"].take();
    assert_eq!(get_limit(json!({})), Value::Null);
    let app = json!({ "name": "app", "resources": { "limits": { "ephemeral-storage": "1Mi" } } });
    assert_eq!(get_limit(json!({ "containers": [app] })), (1344u64 << 20).to_string());
}

#[test]
fn rejection_names_its_cause() {
    let create_with_annotations = |pairs: &[(&str, &str)]| {
        let pairs = pairs
            .iter()
            .map(|(key, value)| (format!("{}{key}", keys::SIDECAR_ANNOTATION_PREFIX), *value));
        create_pod(pairs.collect(), json!({}))
    };
    let create_with_spec = |spec| create_pod(json!({}), spec);
    for (pod, expected) in [
        (create_with_spec(json!({ "hostNetwork": true })), "hostNetwork"),
        (create_with_spec(json!({ "dnsPolicy": "Default" })), "dnsPolicy"),
        (
            create_with_spec(json!({ "containers": [{ "name": "nsqd" }] })),
            "container name \"nsqd\"",
        ),
        (
            create_with_spec(
                json!({ "containers": [{ "name": "a", "ports": [{ "containerPort": 4151 }] }] }),
            ),
            "port 4151",
        ),
        (
            create_with_spec(json!({ "volumes": [{ "name": "nsq-data" }] })),
            "volume name \"nsq-data\"",
        ),
        (create_with_annotations(&[("memory", "1Gi")]), "sidecar-memory is unknown"),
        (
            create_with_annotations(&[("memory-limit", "1GB")]),
            "sidecar-memory-limit: \"1GB\" is not a quantity",
        ),
        (
            create_with_annotations(&[("cpu-request", "2"), ("cpu-limit", "1")]),
            "cpu-request exceeds",
        ),
        (
            create_with_annotations(&[("cpu-request", "2"), ("cpu-limit", "500m")]),
            "cpu-limit: 2 > 500m",
        ),
        (create_with_annotations(&[("disk-limit", "1k")]), "between 16Mi and 1Ti, but is 1k"),
    ] {
        let message = format!("{:#}", inject(pod).unwrap_err());
        assert!(message.contains(expected), "{message}");
    }
}
