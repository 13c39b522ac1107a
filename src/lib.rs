#![doc = include_str!("../docs/tutorial.md")]
#![forbid(unsafe_code)]
#![cfg_attr(docsrs, feature(doc_cfg))]

#[cfg(feature = "client")]
pub mod client;
#[cfg(feature = "server")]
mod digest;
#[cfg(feature = "server")]
mod engine;
#[cfg(feature = "server")]
mod fingerprint;
#[cfg(feature = "server")]
mod key;
#[cfg(feature = "server")]
mod middleware;
#[cfg(feature = "server")]
mod problem;
#[cfg(feature = "server")]
mod record;
#[cfg(feature = "server")]
pub mod store;

/// Exactly-once handlers on Postgres.
#[cfg(feature = "postgres")]
pub mod postgres {
    pub use crate::middleware::Tx;
}

#[cfg(feature = "server")]
pub use crate::{
    engine::{Caller, Disposition, Fallback, Idempotent, IntoTtl, Outcome, OutcomeKind},
    key::IDEMPOTENCY_KEY,
    middleware::{
        BuildError, Builder, HasScope, Idempotency, IdempotencyKey, NoScope, RequireKey, Scoped,
    },
    problem::Problem,
    record::{IDEMPOTENCY_REPLAYED, IDEMPOTENT_REPLAYED},
    store::RecordId,
};
