//! One request's state at one position, from its arrival to its response.

use std::{cell::Cell, rc::Rc};

use actix_web::{HttpMessage, HttpResponse, dev::ServiceRequest};

use super::{
    Outcome, Position, Visit, claim::Claimed, upload::Upload, visit::Operation, work::WorkSlot,
};
use crate::record::{Credentials, Seal};

pub(super) struct Attempt {
    pub(super) position: Position,
    pub(super) outcome: Outcome,
    /// Present from when a key was found until the outcome is reported.
    pub(super) evidence: Option<Evidence>,
    /// Present once the request has gone on to the handler.
    pub(super) visit: Option<Rc<Visit>>,
}

/// What a record is written with, and a retry is checked against.
pub(super) struct Evidence {
    pub(super) seal: Seal,
    pub(super) upload: Upload,
    pub(super) credentials: Credentials,
}

impl Attempt {
    pub(super) fn new(position: Position) -> Self {
        Self { position, outcome: Outcome::new(), evidence: None, visit: None }
    }

    /// Lets the request go on. A key without a claim is unprotected, by a fallback.
    pub(super) fn enter(
        &mut self,
        request: &ServiceRequest,
        operation: Option<Operation>,
        claim: Option<Claimed>,
    ) {
        let visit = Rc::new(Visit {
            settings: Rc::clone(&self.position.settings),
            operation,
            work: WorkSlot::default(),
            expects_marker: Cell::new(false),
            passed: self.position.passed(),
            claim: Cell::new(claim),
            is_superseded: Cell::new(false),
        });
        request.extensions_mut().insert(Rc::clone(&visit));
        self.visit = Some(visit);
    }

    /// Reports a keyed request's outcome once, unless a position further in has.
    pub(super) fn report(&mut self, response: Option<&mut HttpResponse>) {
        let is_superseded = self.visit.as_ref().is_some_and(|visit| visit.is_superseded.get());
        if self.evidence.take().is_some() && !is_superseded {
            self.outcome.report(Some(&self.position.settings), response);
        }
    }
}

impl Drop for Attempt {
    /// After a panic or a forced shutdown, whoever still has the request must not keep its claim
    /// or its transaction.
    fn drop(&mut self) {
        if let Some(visit) = &self.visit {
            visit.work.close();
            drop(visit.claim.take());
            self.report(None);
        }
    }
}
