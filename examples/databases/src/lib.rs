//! One handler for each library. Each makes an order and its record in one transaction.

pub mod with_diesel;
pub mod with_rusqlite;
pub mod with_sea_orm;
pub mod with_tokio_postgres;
