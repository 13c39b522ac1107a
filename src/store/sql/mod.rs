//! The stores on a SQL database. They share everything but their dialect.

mod commands;
mod driver;
mod lane;
#[cfg(feature = "mysql")]
pub(crate) mod mysql;
#[cfg(feature = "postgres")]
pub(crate) mod postgres;
mod server;
#[cfg(feature = "sqlite")]
pub(crate) mod sqlite;
mod statements;
