//! What a position leaves in the request for those further in.

use std::{cell::Cell, rc::Rc, time::Duration};

use actix_web::{
    HttpMessage, HttpRequest,
    dev::{RequestHead, ServiceRequest},
};

use super::{Idempotent, Outcome, Reason, Settings, claim::Claimed, work::WorkSlot};
use crate::key::{Key, Space};

/// A place where a request meets the engine: an `Idempotency`, or a `.wrap(Idempotent)`.
pub(crate) struct Position {
    pub(crate) settings: Rc<Settings>,
    pub(crate) marker: Option<Idempotent>,
    pub(crate) outer: Option<Rc<Visit>>,
    pub(crate) may_have_key: bool,
}

impl Position {
    pub(crate) fn at_marker(marker: Idempotent, outer: Rc<Visit>, head: &RequestHead) -> Self {
        let settings = Rc::clone(&outer.settings);
        let may_have_key = settings.options.key.may_find(head);
        Self { settings, marker: Some(marker), outer: Some(outer), may_have_key }
    }

    /// Under `at_routes_only` an `Idempotency` only carries the settings.
    pub(crate) fn claims(&self) -> bool {
        self.marker.is_some() || !self.settings.options.at_routes_only
    }

    pub(super) async fn find_key(
        &self,
        request: &mut ServiceRequest,
    ) -> Result<Option<Key>, Reason> {
        if self.claims() { self.settings.options.key.find(request).await } else { Ok(None) }
    }

    /// The marker in either spelling. `.app_data` is seen only after routing.
    pub(super) fn marker_for(&self, request: &HttpRequest) -> Option<Idempotent> {
        self.marker.or_else(|| request.app_data().copied())
    }

    /// The TTL, as far as it is known on the way in.
    pub(super) fn ttl(&self, request: &HttpRequest) -> Duration {
        self.marker_for(request).and_then(|marker| marker.ttl).unwrap_or(self.settings.options.ttl)
    }

    /// The positions up to and including this one: those with a key of their own, and those on
    /// the standard header. A request without that header passes the latter unseen, so they must
    /// not count for the former.
    pub(super) fn passed(&self) -> [u8; 2] {
        let mut passed = self.outer.as_ref().map_or([0; 2], |outer| outer.passed);
        let own = &mut passed[usize::from(self.settings.options.key.is_standard())];
        *own = own.saturating_add(1);
        passed
    }

    pub(super) fn space(&self) -> Space {
        let is_standard_header = self.settings.options.key.is_standard();
        let passed = self.outer.as_ref().map_or([0; 2], |outer| outer.passed);
        let depth = passed[usize::from(is_standard_header)];
        Space { depth, is_marker: self.marker.is_some(), is_standard_header }
    }
}

/// One request at one position. The request's extensions hold the innermost so far.
pub(crate) struct Visit {
    pub(crate) settings: Rc<Settings>,
    pub(crate) operation: Option<Operation>,
    pub(crate) work: WorkSlot,
    /// Set by `RequireKey`, which makes sense only beside a marker.
    pub(crate) expects_marker: Cell<bool>,
    pub(super) passed: [u8; 2],
    pub(super) claim: Cell<Option<Claimed>>,
    pub(super) is_superseded: Cell<bool>,
}

pub(crate) struct Operation {
    pub(crate) key: Key,
    pub(crate) scope: String,
    pub(crate) is_recovery: bool,
}

impl Visit {
    pub(crate) fn of(request: &impl HttpMessage) -> Option<Rc<Self>> {
        request.extensions().get().cloned()
    }

    /// Leaves the request to a position further in.
    pub(super) async fn hand_over(&self, outcome: &mut Outcome) {
        self.is_superseded.set(true);
        if let Some(mut claim) = self.claim.take() {
            claim.release(outcome).await;
        }
    }
}
