//! Pins the JSON names of `catalog.json` and `declarations.json`. Most fields have a default, so
//! a renamed one would lose its stored value without an error.

use nsq_catalog::{CatalogUpdate, DesiredState};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

fn assert_round_trip<T: DeserializeOwned + Serialize>(expected: Value) {
    let decoded: T = serde_json::from_value(expected.clone()).unwrap();
    assert_eq!(serde_json::to_value(decoded).unwrap(), expected);
}

fn create_topic_settings() -> Value {
    json!({
        "acks": "Hub",
        "paused": true,
        "deletionPolicy": "Delete",
        "retention": { "maxAge": "1h", "maxSize": 1024 },
        "deduplicate": { "key": "/id", "window": "10m", "maxKeys": 7 },
        "limits": { "maxAge": "2h", "maxSize": 2048, "whenFull": "DropOldest" },
    })
}

fn create_channel_settings() -> Value {
    json!({
        "paused": false,
        "deletionPolicy": "Delete",
        "ordering": { "key": "/a", "sortBy": "/b", "window": "5s" },
        "deadLetter": { "maxAttempts": 3, "topic": "failed" },
        "filter": [{ "key": "/c", "equals": "x", "oneOf": ["y"], "matches": "z" }],
        "startFrom": "Beginning",
    })
}

#[test]
fn catalog_file_keeps_every_field() {
    assert_round_trip::<CatalogUpdate>(json!({
        "revision": 1,
        "hubs": 2,
        "entries": [
            [{ "topic": "orders" }, {
                "created": 3,
                "deleted": 4,
                "emptied": 5,
                "paused": [6, true],
                "declared": [7, { "Topic": create_topic_settings() }],
                "home": [8, { "hub": 1, "movingFrom": 0 }],
            }],
            [{ "topic": "orders", "channel": "billing" }, {
                "created": 9,
                "declared": [10, { "Channel": create_channel_settings() }],
                "rewound": [11, 12],
            }],
            [{ "topic": "orders", "channel": "old" }, { "created": 13, "declared": [14, "Orphaned"] }],
            [{ "topic": "clicks" }, { "created": 15, "declared": [16, "None"] }],
        ],
    }));
}

#[test]
fn desired_state_keeps_every_field() {
    assert_round_trip::<DesiredState>(json!({
        "revision": 1,
        "hubs": 2,
        "topics": {
            "orders": {
                "settings": create_topic_settings(),
                "channels": { "billing": create_channel_settings() },
                "home": { "hub": 1, "movingFrom": 0 },
            },
        },
    }));
}
