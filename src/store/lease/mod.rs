//! Stores on a server that cannot see a holder die.
//!
//! Write the few atomic commands of [`LeaseServer`], and wrap them in a [`LeaseStore`]. That gives
//! each claim an owner token, renews its lease from a thread of its own, repeats a command whose
//! reply was lost, and takes back a claim that nobody heard of. The Redis and SQL stores are built
//! this way. `examples/own_store.rs` is a whole one.

pub(super) mod hold;
mod keeper;
pub(super) mod server;
mod store;

pub use self::{
    server::{Lease, LeaseServer, LeaseStatus},
    store::LeaseStore,
};
