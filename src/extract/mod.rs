//! What handlers can ask for.

mod key;
mod receipt;
mod refuse;
mod steps;
#[cfg(feature = "postgres")]
mod tx;

#[cfg(feature = "postgres")]
pub use self::tx::Tx;
pub use self::{
    key::IdempotencyKey,
    receipt::{Issued, Receipt},
    steps::Steps,
};
