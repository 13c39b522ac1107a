//! The stores on a SQL database. They share everything but their dialect.

mod driver;
mod lane;
pub(crate) mod postgres;
pub(crate) mod server;
mod statements;
