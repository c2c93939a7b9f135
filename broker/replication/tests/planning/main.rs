//! The records that a `Replica` proposes. `tests/replication` checks their safety in all orders.

mod fixture;
mod leadership;
mod lifecycle;
mod membership;
