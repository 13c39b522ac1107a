//! A request's path, once for both markers and every store. Start at `serve.rs`.

mod admit;
mod capture;
mod compare;
pub(crate) mod context;
mod decide;
pub(crate) mod detach;
pub(crate) mod find;
mod finish;
mod identify;
pub(crate) mod issuer;
pub(crate) mod key_source;
pub(crate) mod layer;
pub(crate) mod marker;
pub(crate) mod once;
pub(crate) mod outcome;
pub(crate) mod refusal;
mod reminder;
mod replay;
pub(crate) mod required;
pub(crate) mod route;
pub(crate) mod scope;
pub(crate) mod serve;
pub(crate) mod settings;
mod stall;
pub(crate) mod steps;
#[cfg_attr(not(feature = "postgres"), allow(dead_code))]
pub(crate) mod transaction;
mod upload;
