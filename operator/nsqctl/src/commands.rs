//! The commands that have no counterpart among NSQ's utilities.

pub mod admin;
pub mod bench;
pub mod can_i;
pub mod doctor;
pub mod drain;
pub mod message;
pub mod peek;
pub mod promote;
pub mod replay;
mod search;
pub mod status;
pub mod top;
