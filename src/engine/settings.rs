//! What the builder decided.

use std::{sync::Arc, time::Duration};

use actix_web::{
    HttpRequest, HttpResponse,
    dev::RequestHead,
    http::{StatusCode, header::HeaderName},
};

use super::{
    key_source::{KeySource, Lookup, OnRequest, takes_part},
    marker::Idempotent,
    outcome::Outcome,
    scope::ScopeSource,
};
use crate::{
    operation::{claim::Claimant, shutdown::Gate},
    problem::Problem,
    record::{CredentialHeaders, ReplyRules, Seal, Trace},
    store::{RecordId, Store, contract::Traits, transfer::CALL_LIMIT},
};

/// What to do when a request cannot be given the full guarantee.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fallback {
    /// Answer with a refusal, and do not run the handler.
    Refuse,
    /// Run the handler, though the work may then be done twice.
    Execute,
}

impl Fallback {
    /// Whether the work runs without a claim. If so, the log says it.
    pub(super) fn lets_run(self, id: RecordId) -> bool {
        if self == Self::Execute {
            log::warn!("running record {id} without protection, as configured");
        }
        self == Self::Execute
    }
}

type Reshape = Arc<dyn Fn(&Problem, &HttpRequest) -> HttpResponse + Send + Sync>;
type Observer = Arc<dyn Fn(&Outcome) + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) store: Arc<dyn Store>,
    pub(crate) traits: Traits,
    pub(crate) has_transactions: bool,
    pub(crate) scope: ScopeSource,
    pub(crate) options: Options,
    pub(crate) gate: Gate,
}

/// The settings that have defaults.
#[derive(Clone)]
pub(crate) struct Options {
    pub(crate) key: KeySource,
    pub(crate) ttl: Duration,
    pub(crate) wait: Duration,
    pub(crate) when_busy: Fallback,
    pub(crate) when_interrupted: Fallback,
    pub(crate) when_store_fails: Fallback,
    pub(crate) max_response_size: usize,
    pub(crate) at_routes_only: bool,
    pub(crate) credential_headers: CredentialHeaders,
    pub(crate) fingerprint_headers: Vec<HeaderName>,
    pub(crate) reply: ReplyRules,
    pub(crate) record_if: Option<Arc<dyn Fn(StatusCode) -> bool + Send + Sync>>,
    pub(crate) fingerprint: Option<OnRequest<Vec<u8>>>,
    pub(crate) error_handler: Option<Reshape>,
    pub(crate) observe: Option<Observer>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            key: KeySource::Standard,
            ttl: Duration::from_secs(86_400),
            wait: Duration::from_secs(10),
            when_busy: Fallback::Refuse,
            when_interrupted: Fallback::Execute,
            when_store_fails: Fallback::Refuse,
            max_response_size: 4 << 20,
            at_routes_only: false,
            credential_headers: CredentialHeaders::default(),
            fingerprint_headers: Vec::new(),
            reply: ReplyRules::default(),
            record_if: None,
            fingerprint: None,
            error_handler: None,
            observe: None,
        }
    }
}

impl Settings {
    pub(crate) fn new(store: Arc<dyn Store>, scope: ScopeSource, options: Options) -> Self {
        let (traits, has_transactions) = (store.traits(), store.transactions().is_some());
        Self { store, traits, has_transactions, scope, options, gate: Gate::default() }
    }

    #[inline]
    pub(super) fn seal(&self, id: RecordId, scope: &str, key: &[u8]) -> Seal {
        if self.traits.is_in_process { Seal::none(id) } else { Seal::new(id, scope, key) }
    }

    pub(super) fn claimant<'a>(
        &'a self,
        id: RecordId,
        trace: &'a Trace,
        ttl: Duration,
        has_given_up: fn() -> bool,
    ) -> Claimant<'a> {
        let limit = if self.traits.keeps_time { Duration::MAX } else { CALL_LIMIT };
        Claimant {
            store: &*self.store,
            limit,
            id,
            trace: trace.as_bytes(),
            ttl,
            wait: self.options.wait,
            has_given_up,
        }
    }

    pub(super) fn ttl(&self, marker: Option<Idempotent>) -> Duration {
        marker.and_then(|marker| marker.ttl).unwrap_or(self.options.ttl)
    }

    pub(super) fn report(&self, mut outcome: Outcome, response: Option<&mut HttpResponse>) {
        outcome.status = response.as_ref().map(|response| response.status()).or(outcome.status);
        if let Some(observe) = &self.options.observe {
            observe(&outcome);
        }
        if let Some(response) = response {
            response.extensions_mut().insert(outcome);
        }
    }
}

impl Options {
    pub(super) fn is_webhook(&self) -> bool {
        self.reply.is_status_only
    }

    pub(crate) fn set_key(&mut self, key: KeySource, is_webhook: bool) {
        (self.key, self.reply.is_status_only) = (key, is_webhook);
    }

    /// Under `at_routes_only` an `Idempotency` only carries the settings.
    pub(crate) fn claims_at(&self, marker: Option<Idempotent>) -> bool {
        marker.is_some() || !self.at_routes_only
    }

    #[inline]
    pub(crate) fn look_up_key(&self, head: &RequestHead) -> Lookup {
        if takes_part(&head.method) { self.key.look_up(head) } else { Lookup::Absent }
    }

    /// As far as the head tells.
    pub(super) fn has_key(&self, head: &RequestHead) -> bool {
        !matches!(self.look_up_key(head), Lookup::Absent)
    }
}
