//! What is stored for an operation.

mod coding;
mod credentials;
mod plaintext;
mod reply;
mod seal;
mod step_list;
mod trace;

pub use self::reply::{IDEMPOTENCY_REPLAYED, IDEMPOTENT_REPLAYED};
pub(crate) use self::{
    coding::make_acceptable,
    credentials::{CredentialHeaders, Credentials},
    plaintext::{Evidence, Record},
    reply::{Reply, ReplyRules},
    seal::{Seal, Unsealed},
    step_list::{StepList, StoredStep},
    trace::{EarlierAttempt, Trace},
};
