//! The way out: what becomes of the handler's response, its claim and its transaction.

use std::{cell::Cell, rc::Rc, time::Duration};

use actix_web::{
    Error, HttpMessage, HttpRequest, HttpResponse,
    dev::{ServiceRequest, ServiceResponse},
    error::ErrorInternalServerError,
    http::StatusCode,
    web::Bytes,
};

use super::{
    Disposition, Idempotent, Outcome, OutcomeKind, Position, Visit,
    admit::{Admission, Evidence},
    capture::capture,
    claim::Claimed,
    work::{Work, WorkSlot},
};
use crate::{
    record::{Record, Reply},
    store,
};

/// A request that is with its handler.
pub(super) struct Attempt {
    position: Position,
    visit: Rc<Visit>,
    evidence: Option<Evidence>,
    /// For the error in [`Attempt::check_unclaimed`].
    may_have_key: bool,
    outcome: Outcome,
    is_reported: bool,
}

/// How the claim is to end.
enum Ending {
    Record(Bytes, Duration),
    Release,
    Abandon,
}

impl Attempt {
    pub(super) fn begin(
        position: Position,
        admission: Admission,
        outcome: Outcome,
        request: &ServiceRequest,
    ) -> Self {
        let visit = Rc::new(Visit {
            settings: Rc::clone(&position.settings),
            operation: admission.operation,
            work: WorkSlot::default(),
            depth: position.space().depth,
            claim: Cell::new(admission.claim),
            is_superseded: Cell::new(false),
        });
        request.extensions_mut().insert(Rc::clone(&visit));
        Self {
            may_have_key: !position.claims() && position.settings.options.key.may_find(request),
            position,
            visit,
            evidence: admission.evidence,
            outcome,
            is_reported: false,
        }
    }

    pub(super) async fn settle(
        mut self,
        result: Result<ServiceResponse, Error>,
    ) -> Result<ServiceResponse, Error> {
        let mut claim = self.visit.claim.take();
        let (mut result, mut ending) = (result.map(ServiceResponse::into_parts), Ending::Release);
        let kind = match &mut result {
            Ok((request, _)) if claim.is_none() => self.check_unclaimed(request),
            Err(_) if claim.is_none() => OutcomeKind::Unprotected,
            Ok((request, response)) => self.judge(request, response, &mut ending).await,
            Err(error) if error.as_response_error().status_code().is_server_error() => {
                OutcomeKind::Unknown
            }
            Err(_) => OutcomeKind::Released,
        };
        self.outcome.kind = kind;
        if kind == OutcomeKind::Unknown {
            ending = Ending::Abandon;
        }

        if let Some(work) = self.visit.work.take().transpose() {
            let response = result.as_mut().ok().map(|(_, response)| response);
            Box::pin(self.end_work(work, response, &mut claim, &mut ending)).await;
        }
        match (claim, ending) {
            (None, _) => {}
            (Some(claim), Ending::Release) => claim.release(&mut self.outcome).await,
            (Some(claim), Ending::Abandon) => claim.abandon(&mut self.outcome).await,
            (Some(claim), Ending::Record(record, ttl)) => {
                if !claim.complete(record, ttl, &mut self.outcome).await {
                    self.outcome.kind = OutcomeKind::RecordFailed;
                }
            }
        }
        self.report(result.as_mut().ok().map(|(_, response)| response));
        result.map(|(request, response)| ServiceResponse::new(request, response))
    }

    /// Decides on a claimed request's response, and sets `ending` if there is a record.
    async fn judge(
        &self,
        request: &HttpRequest,
        response: &mut HttpResponse,
        ending: &mut Ending,
    ) -> OutcomeKind {
        let (settings, options) = (&self.position.settings, &self.position.settings.options);
        let marker = self.position.marker.or_else(|| request.app_data::<Idempotent>().copied());
        let (Some(marker), Some(operation), Some(evidence)) =
            (marker, &self.visit.operation, &self.evidence)
        else {
            return OutcomeKind::Unprotected;
        };
        let id = evidence.seal.id;

        let came_late = settings.scope.came_late(&operation.scope, request).await;
        if came_late {
            log::error!(
                "record {id}: the caller was authenticated inside the idempotency middleware, so \
                 retries get 410 instead of the response. Wrap authentication after `Idempotency` \
                 so that it runs first, or mark the route with `.wrap(Idempotent)` inside it"
            );
        } else if operation.scope.is_empty() {
            log::warn!("record {id}: the request has no scope, so a retry will run again");
            return OutcomeKind::Unprotected;
        }

        let (status, chosen) = (response.status(), response.extensions().get().copied());
        match chosen {
            Some(Disposition::Record) => {}
            None if (options.record_if)(status) => {}
            None | Some(Disposition::Release) => return OutcomeKind::Released,
            Some(Disposition::Unknown) => return OutcomeKind::Unknown,
        }
        let body = match came_late {
            true => Err("belongs to a caller who was not known in time"),
            false => capture(response, options.max_response_size).await,
        };
        let fingerprint = evidence.upload.finish().await;
        if fingerprint.is_none() && chosen.is_none() && !is_success(status) {
            return OutcomeKind::Released;
        }
        let body = body.and_then(|body| match fingerprint {
            Some(_) => Ok(body),
            None => Err("came before the end of the upload"),
        });
        let (reply, kind) = match &body {
            _ if came_late => (Reply::Done, OutcomeKind::NotKept),
            Ok(body) => (Reply::kept(request.head(), response.head(), body), OutcomeKind::Recorded),
            Err(reason) => {
                log::warn!("record {id}: the response {reason}, so retries get 410");
                (Reply::not_kept(response.head()), OutcomeKind::NotKept)
            }
        };
        let credentials = evidence.credentials;
        match evidence.seal.close(&Record { fingerprint, credentials, reply }) {
            Ok(sealed) => {
                *ending = Ending::Record(sealed, marker.ttl.unwrap_or(options.ttl));
                kind
            }
            Err(error) => {
                log::error!("cannot seal record {id}: {error}");
                OutcomeKind::Unknown
            }
        }
    }

    fn check_unclaimed(&self, request: &HttpRequest) -> OutcomeKind {
        if self.may_have_key
            && !self.visit.is_superseded.get()
            && request.app_data::<Idempotent>().is_some()
        {
            log::error!(
                "the route {:?} is not protected: `at_routes_only()` ignores \
                 `.app_data(Idempotent)`. Mark it with `.wrap(Idempotent)`",
                request.match_pattern().unwrap_or_default()
            );
        }
        OutcomeKind::Unprotected
    }

    /// Commits the handler's transaction under a success, with the record if there is one.
    async fn end_work(
        &mut self,
        work: Result<Box<dyn Work>, store::Error>,
        response: Option<&mut HttpResponse>,
        claim: &mut Option<Claimed>,
        ending: &mut Ending,
    ) {
        let Some(response) = response.filter(|response| is_success(response.status())) else {
            if let Ok(work) = work {
                // If this fails the connection is gone, and the server rolls back.
                let _ = self.outcome.timed(|| work.roll_back()).await;
            }
            return;
        };
        let completion = match (&mut *claim, &*ending) {
            (Some(claim), Ending::Record(record, ttl)) => {
                Some((&mut *claim.hold, &record[..], *ttl))
            }
            _ => None,
        };
        let ends_claim = completion.is_some();
        let committed = match work {
            Ok(work) => self.outcome.timed(|| work.commit(completion)).await,
            Err(error) => Err(error),
        };
        match committed {
            Ok(()) if ends_claim => *claim = None,
            Ok(()) => {}
            Err(error) => {
                let id = self.outcome.record_id.map(|id| format!(" of record {id}"));
                log::error!("the transaction{} did not commit: {error}", id.unwrap_or_default());
                *response = ErrorInternalServerError("The transaction did not commit.").into();
                // Had the commit arrived after all, the record is there and a release leaves it.
                if ends_claim {
                    (*ending, self.outcome.kind) = (Ending::Release, OutcomeKind::Released);
                }
            }
        }
    }

    fn report(&mut self, response: Option<&mut HttpResponse>) {
        let is_due = self.evidence.is_some() && !self.visit.is_superseded.get();
        if is_due && !std::mem::replace(&mut self.is_reported, true) {
            self.outcome.report(Some(&self.position.settings), response);
        }
    }
}

impl Drop for Attempt {
    /// After a panic or a forced shutdown. Whoever still has the request must not keep its claim
    /// or its transaction.
    fn drop(&mut self) {
        drop(self.visit.work.take());
        drop(self.visit.claim.take());
        self.report(None);
    }
}

fn is_success(status: StatusCode) -> bool {
    status.is_success() || status.is_redirection()
}
