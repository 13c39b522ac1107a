//! What handlers can ask for.

mod key;
mod refuse;
#[cfg(feature = "postgres")]
mod tx;

pub use self::key::IdempotencyKey;
#[cfg(feature = "postgres")]
pub use self::tx::Tx;
