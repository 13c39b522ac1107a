//! The actix glue.

mod builder;
mod extract;
mod marker;
mod outer;
mod passage;
mod require_key;
#[cfg(feature = "postgres")]
mod tx;

#[cfg(feature = "postgres")]
pub use self::tx::Tx;
pub use self::{
    builder::{BuildError, Builder, HasScope, NoScope, Scoped},
    extract::IdempotencyKey,
    outer::Idempotency,
    require_key::RequireKey,
};
