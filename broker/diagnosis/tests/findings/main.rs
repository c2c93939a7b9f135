//! The findings on constructed states.

mod brokers;
mod channels;
mod consumers;
mod fixture;
mod objects;
mod scope;
