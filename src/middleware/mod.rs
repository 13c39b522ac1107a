//! The actix glue.

mod build_error;
mod builder;
mod extract;
mod outer;
mod require_key;
mod service;
#[cfg(feature = "postgres")]
mod tx;

#[cfg(feature = "postgres")]
pub use self::tx::Tx;
pub use self::{
    build_error::BuildError,
    builder::{Builder, HasScope, NoScope, Scoped},
    extract::IdempotencyKey,
    outer::Idempotency,
    require_key::RequireKey,
};
