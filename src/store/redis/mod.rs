//! The Redis and Valkey store.

mod check;
mod command;
mod node;
mod server;
mod store;
mod topology;

pub use self::store::RedisStore;
