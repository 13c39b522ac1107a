//! Where claims and records are kept.
//!
//! | Store | Shared by | A dead holder's key is free |
//! | --- | --- | --- |
//! | [`FileStore`], the default | every process that sees the directory | at once |
//! | [`MemoryStore`] | one process | records die with the process |
//! | `RedisStore`, feature `redis` | a fleet | when its lease ends |
//! | `PostgresStore`, feature `postgres` | a fleet | when its lease ends |
//! | `MySqlStore`, feature `mysql` | a fleet | when its lease ends |
//! | `SqliteStore`, feature `sqlite` | every process on the host | when its lease ends |
//!
//! A store handles opaque ids and bytes, and knows nothing of HTTP:
//!
//! ```
//! use std::time::Duration;
//!
//! use actix_web_idempotency::{RecordId, store::{Bytes, Claim, MemoryStore, Store}};
//!
//! # actix_web::rt::System::new().block_on(async {
//! let (store, id, ttl) = (MemoryStore::isolated(), RecordId::from([7; 32]), Duration::from_secs(60));
//!
//! let Claim::Won(mut hold) = store.claim(id, b"trace", ttl).await.unwrap() else { panic!() };
//! assert!(matches!(store.claim(id, b"trace", ttl).await, Ok(Claim::Busy)));
//!
//! hold.complete(Bytes::from("record"), ttl).await.unwrap();
//! assert!(matches!(store.claim(id, b"trace", ttl).await, Ok(Claim::Recorded(r)) if r == "record"));
//! # });
//! ```

mod batch;
#[cfg(feature = "testing")]
pub mod conformance;
pub(crate) mod contract;
mod error;
mod expiry;
mod file;
mod id;
pub mod lease;
mod memory;
#[cfg(feature = "redis")]
mod redis;
#[cfg(any(feature = "postgres", feature = "sqlite", feature = "mysql"))]
pub(crate) mod sql;
pub(crate) mod transfer;

pub use bytes::Bytes;

pub(crate) use self::expiry::LONGEST_TTL;
#[cfg(feature = "redis")]
pub use self::redis::RedisStore;
#[cfg(feature = "mysql")]
pub use self::sql::mysql::MySqlStore;
#[cfg(feature = "postgres")]
pub use self::sql::postgres::store::PostgresStore;
#[cfg(feature = "sqlite")]
pub use self::sql::sqlite::SqliteStore;
pub use self::{
    contract::{Claim, Hold, Store, StoreFuture, Stored},
    error::Error,
    file::FileStore,
    id::{InvalidRecordId, RecordId},
    memory::MemoryStore,
};
