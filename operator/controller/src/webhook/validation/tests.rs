use super::*;

fn create_object(spec_yaml: &str) -> Value {
    let spec: Value = serde_yaml::from_str(&format!("{{{spec_yaml}}}")).unwrap();
    json!({ "metadata": { "name": "billing" }, "spec": spec })
}

fn create_references() -> References {
    References { hub_count: Some(2), topic_name: Some("orders".to_owned()) }
}

fn list_patterns(schema: &Value) -> Vec<&str> {
    let children = schema.as_object().into_iter().flat_map(|fields| fields.values());
    children.flat_map(list_patterns).chain(schema["pattern"].as_str()).collect()
}

#[test]
fn every_pattern_of_a_spec_has_an_explanation() {
    let patterns = Vec::from_iter(SPEC_SCHEMAS.values().flat_map(list_patterns));
    assert!(patterns.len() > 40);
    for pattern in patterns {
        assert!(Syntax::find_by_pattern(pattern).is_some(), "{pattern} is not a Syntax");
    }
}

#[test]
fn violation_names_the_field_and_the_correction() {
    for (kind, spec, expected_field, expected_text) in [
        ("NsqCluster", "hubs: {storage: {size: 10GB}}", "hubs.storage.size", "did you mean 10G?"),
        ("NsqCluster", "hubs: {diskLimit: 11Gi}", "hubs.diskLimit", "11Gi exceeds the volume"),
        ("NsqCluster", "maxDelay: 7days", "maxDelay", "did you mean 7d?"),
        ("NsqCluster", "members: {quotas: {a: {disk: 1GB}}}", "members.quotas.a.disk", "mean 1G?"),
        ("NsqCluster", "members: {namespaces: [a, Shop]}", "members.namespaces[1]", "mean shop?"),
        (
            "NsqCluster",
            "sidecar: {resources: {limits: {memory: 512m}}}",
            "sidecar.resources.limits.memory",
            "since m means thousandths of a byte; did you mean 512Mi?",
        ),
        (
            "NsqCluster",
            "hubs: {resources: {requests: {cpu: 0.6}, limits: {cpu: 500m}}}",
            "hubs.resources",
            "0.6 > 500m",
        ),
        (
            "NsqCluster",
            "hubs: {resources: {limits: {cpu: [1]}}}",
            "hubs.resources.limits.cpu",
            "[1] is not",
        ),
        ("Topic", "cluster: main, retention: {maxAge: 60}", "retention.maxAge", "did you mean 1m?"),
        ("Topic", "cluster: main, homeHub: 2", "homeHub", "use an ordinal from 0 to 1"),
        ("Channel", "topic: a, ordering: {key: customer.id}", "ordering.key", "mean /customer/id?"),
        (
            "Channel",
            "topic: a, deadLetter: {topic: orders}",
            "deadLetter.topic",
            "own dead letters",
        ),
        ("Channel", "topic: a, startFrom: '2030-13-01T00:00:00Z'", "startFrom", "is not Beginning"),
    ] {
        let object = create_object(spec);
        let violations = list_new_violations(kind, &object, None, &create_references());
        let [violation] = &violations[..] else { panic!("{spec}: {violations:?}") };
        assert!(violation.starts_with(&format!("spec.{expected_field}: ")), "{violation}");
        assert!(violation.contains(expected_text), "{violation}");

        let repeated = list_new_violations(kind, &object, Some(&object), &create_references());
        assert!(repeated.is_empty(), "a stored resource is rejected: {repeated:?}");
    }
}

#[test]
fn valid_resource_or_absent_reference_has_no_violation() {
    for (kind, spec) in [
        (
            "NsqCluster",
            "hubs: {diskLimit: 10Gi, resources: {requests: {cpu: 0.7}, limits: {cpu: 700m}}}",
        ),
        ("NsqCluster", "sidecar: {resources: {limits: {memory: 1181116006400m}}}"),
        ("Topic", "cluster: main, homeHub: 9, limits: {maxSize: 1000000}"),
        ("Channel", "topic: orders, deadLetter: {topic: orders}"),
    ] {
        let violations =
            list_new_violations(kind, &create_object(spec), None, &References::default());
        assert!(violations.is_empty(), "{violations:?}");
    }
}
