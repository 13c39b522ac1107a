#![cfg_attr(feature = "server", doc = include_str!("tutorial.md"))]
#![cfg_attr(not(feature = "server"), doc = "`Idempotency-Key` retries, without the server half.")]
#![forbid(unsafe_code)]
#![cfg_attr(docsrs, feature(doc_cfg))]

#[cfg(feature = "server")]
mod boxed;
#[cfg(feature = "client")]
pub mod client;
#[cfg(feature = "server")]
mod digest;
#[cfg(feature = "server")]
mod engine;
#[cfg(feature = "server")]
mod extract;
#[cfg(feature = "server")]
mod fingerprint;
#[cfg(feature = "server")]
mod key;
#[cfg(feature = "server")]
mod middleware;
#[cfg(feature = "utoipa")]
mod openapi;
#[cfg(feature = "server")]
mod operation;
#[cfg(feature = "server")]
mod problem;
#[cfg(feature = "server")]
mod record;
#[cfg(feature = "server")]
pub mod store;
#[cfg(feature = "server")]
mod version;

/// Exactly-once handlers on Postgres.
#[cfg(feature = "postgres")]
pub mod postgres {
    pub use crate::extract::Tx;
}

#[cfg(feature = "server")]
pub use crate::{
    engine::{
        find::{FoundOperation, OperationState},
        issuer::ReceiptError,
        marker::{Disposition, Idempotent, IntoTtl},
        outcome::{Outcome, OutcomeKind},
        scope::Caller,
        settings::Fallback,
    },
    extract::{IdempotencyKey, Issued, Receipt, Steps},
    key::IDEMPOTENCY_KEY,
    middleware::{BuildError, Builder, HasScope, Idempotency, NoScope, RequireKey, Scoped},
    operation::step::{Step, StepError, StepFault},
    problem::Problem,
    record::{IDEMPOTENCY_REPLAYED, IDEMPOTENT_REPLAYED},
    store::RecordId,
};

/// Compiles the manual's snippets.
#[cfg(all(doctest, feature = "server"))]
mod manual {
    #[doc = include_str!("../README.md")]
    struct Readme;
    #[doc = include_str!("../docs/guarantees.md")]
    struct Guarantees;
    #[doc = include_str!("../docs/placement.md")]
    struct Placement;
    #[doc = include_str!("../docs/settings.md")]
    struct Settings;
    #[doc = include_str!("../docs/testing.md")]
    struct Testing;
    #[doc = include_str!("../docs/steps.md")]
    struct Steps;
    #[doc = include_str!("../docs/webhooks.md")]
    struct Webhooks;
    #[doc = include_str!("../docs/operations.md")]
    struct Operations;
    #[cfg(all(feature = "redis", feature = "testing"))]
    #[doc = include_str!("../docs/stores.md")]
    struct Stores;
    #[cfg(feature = "client")]
    #[doc = include_str!("../docs/consumers.md")]
    struct Consumers;
}
