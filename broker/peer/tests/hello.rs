//! Pins the JSON of `Hello`, and tests the version negotiation.

use nsq_peer::Hello;
use serde_json::json;

#[test]
fn hello_keeps_its_json() {
    let json = serde_json::to_string(&Hello::new("hub-0")).unwrap();
    assert_eq!(json, r#"{"version":2,"newest":3,"name":"hub-0"}"#);
}

#[test]
fn negotiation_selects_the_newest_common_version() {
    for (min_version, max_version, expected) in [
        (1, 1, None),
        (1, 2, Some(2)),
        (2, 3, Some(3)),
        (3, 99, Some(3)),
        (4, 99, None),
        (3, 2, None),
    ] {
        let json = json!({ "version": min_version, "newest": max_version, "name": "peer" });
        let hello: Hello = serde_json::from_value(json).unwrap();
        assert_eq!(hello.negotiate_version().ok(), expected, "{hello:?}");
    }
}

#[test]
fn hello_with_a_purpose_keeps_its_json() {
    let hello = Hello::with_purpose("hub-0", nsq_peer::LinkPurpose::Shard(2), Some(1));
    let expected = r#"{"version":2,"newest":3,"name":"hub-0","purpose":{"Shard":2},"shard":1}"#;
    assert_eq!(serde_json::to_string(&hello).unwrap(), expected);
}
