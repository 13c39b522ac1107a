//! The actix glue.

mod build_error;
mod builder;
mod idempotency;
mod require_key;
mod service;

pub use self::{
    build_error::BuildError,
    builder::{Builder, HasScope, NoScope, Scoped},
    idempotency::Idempotency,
    require_key::RequireKey,
};
