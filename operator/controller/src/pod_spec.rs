//! Accesses the lists in an untyped pod spec.

use serde_json::{Value, json};

/// Returns the init containers and then the other containers of `spec`.
pub fn iter_containers(spec: &Value) -> impl Iterator<Item = &Value> {
    iter_array(&spec["initContainers"]).chain(iter_array(&spec["containers"]))
}

/// Returns the elements of `array`, or none if it is absent.
pub fn iter_array(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}

/// Returns the array in `field` of `object`, after creating it if it is absent.
pub fn get_or_insert_array<'a>(object: &'a mut Value, field: &str) -> &'a mut Vec<Value> {
    if !object[field].is_array() {
        object[field] = json!([]);
    }
    object[field].as_array_mut().expect("the field was set to an array above")
}
