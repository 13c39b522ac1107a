//! The Postgres store.

mod dialect;
pub(crate) mod store;
pub(crate) mod transaction;
