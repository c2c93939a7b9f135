use nsq_api::Channel;
use serde_json::json;

use super::*;

/// One namespace can have four small resources.
const LIMIT_BYTES: usize = 5 * (BYTES_PER_RESOURCE + 100);

/// Creates the Channel `NAMESPACE/NAME`, with a filter if `value_len` is above 0.
fn create_channel(path: &str, value_len: usize, has_conditions: bool) -> Decoded<Channel> {
    let (namespace, name) = path.split_once('/').unwrap();
    let annotations = json!({ "note": "x" });
    let mut object = json!({
        "metadata": { "name": name, "namespace": namespace, "annotations": annotations },
        "spec": { "topic": "t" },
    });
    if value_len > 0 {
        object["spec"]["filter"] = json!([{ "key": "/a", "equals": "x".repeat(value_len) }]);
    }
    if has_conditions {
        let condition = json!({
            "type": "Ready", "status": "True", "reason": "Synced", "message": "",
            "lastTransitionTime": "2027-01-01T00:00:00Z",
        });
        object["status"] = json!({ "conditions": [condition] });
    }
    serde_json::from_value(object).unwrap()
}

/// Returns the names of the stored resources, each with whether it has its settings.
fn list_stored(events: Vec<Event<Decoded<Channel>>>) -> Vec<(String, bool)> {
    let stored = events.into_iter().filter_map(|event| match event {
        Event::Apply(resource) | Event::InitApply(resource) => Some(resource),
        _ => None,
    });
    stored
        .map(|resource| (get_name(&resource).to_owned(), resource.decode_error().is_none()))
        .collect()
}

#[test]
fn namespace_with_many_resources_leaves_memory_for_another() {
    let mut budget = ResourceBudget::new(LIMIT_BYTES + 1000);
    let mut count_stored = |event| list_stored(budget.filter_event(event)).len();
    let apply = |path: &str| Event::Apply(create_channel(path, 0, false));
    assert_eq!((0..50).map(|index| count_stored(apply(&format!("a/{index}")))).sum::<usize>(), 4);
    assert_eq!(count_stored(apply("b/0")), 1);
    assert_eq!(count_stored(apply("a/0")), 1, "a cached resource still changes");
    for path in ["a/0", "a/1"] {
        count_stored(Event::Delete(create_channel(path, 0, false)));
    }
    assert_eq!(count_stored(apply("a/50")), 1);
}

#[test]
fn oversized_resource_keeps_only_its_names() {
    let event = Event::Apply(create_channel("a/huge", LIMIT_BYTES, true));
    let events = ResourceBudget::new(LIMIT_BYTES).filter_event(event);
    let [Event::Apply(stored)] = &events[..] else { panic!("expected one event: {events:?}") };
    assert_eq!((stored.decode_error(), &*stored.spec.topic), (Some(BUDGET_EXCEEDED_MESSAGE), "t"));
    assert_eq!((&stored.spec.settings, &stored.metadata.annotations), (&Default::default(), &None));
    assert!(stored.status.is_some());
}

#[test]
fn list_drops_new_resources_and_never_one_that_has_a_status() {
    let mut budget = ResourceBudget::new(LIMIT_BYTES);
    let resources = (0..9).map(|index| create_channel(&format!("a/{index}"), 0, index >= 4));
    let events =
        [Event::Init].into_iter().chain(resources.map(Event::InitApply)).chain([Event::InitDone]);
    let stored = list_stored(events.flat_map(|event| budget.filter_event(event)).collect());
    let expected = [("4", true), ("5", true), ("6", true), ("7", true), ("8", false)];
    assert_eq!(stored, expected.map(|(name, has_settings)| (name.to_owned(), has_settings)));
}
