//! Claiming an operation, waiting for it and ending it. Nothing here knows of HTTP.

pub(crate) mod claim;
pub(crate) mod held;
mod holders;
pub(crate) mod limit;
pub(crate) mod shutdown;
pub(crate) mod step;
pub(crate) mod step_log;
pub(crate) mod timing;
