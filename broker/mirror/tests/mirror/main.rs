//! Tests leaders and followers on faulty disks, over in-memory connections and in simulated time.

mod capacity;
mod disk_errors;
mod fixture;
mod reconcile;
mod repair;
mod simulation;
mod stream;
