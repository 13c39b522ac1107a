//! What a layer leaves in the request, for extractors and for layers further in.

use std::{
    cell::{Cell, OnceCell},
    rc::Rc,
    sync::{Arc, atomic::AtomicBool},
};

use actix_web::{
    HttpMessage, HttpRequest, HttpResponse,
    dev::{Payload, ServiceRequest},
};

use futures_util::lock::Mutex;

use super::{
    decide::StepProgress,
    marker::Idempotent,
    outcome::Outcome,
    scope::Scope,
    settings::Settings,
    stall::{Reading, Watched},
    transaction::TransactionSlot,
    upload::{Upload, into_payload},
};
use crate::{
    key::{Key, Place},
    operation::held::Held,
    record::{Credentials, Evidence, Seal, StepList},
    version::Version,
};

/// A request with a key: what its record is written with, and a retry is checked against.
pub(crate) struct Keyed {
    pub(crate) key: Key,
    pub(crate) scope: Scope,
    pub(super) place: Place,
    pub(crate) seal: Seal,
    pub(super) upload: Upload,
    pub(super) credentials: Credentials,
}

impl Keyed {
    pub(super) fn evidence(&self) -> Evidence {
        Evidence {
            version: Version::CURRENT,
            fingerprint: self.upload.fingerprint(),
            credentials: self.credentials,
        }
    }
}

pub(crate) struct RequestContext {
    pub(crate) settings: Rc<Settings>,
    pub(crate) marker: Option<Idempotent>,
    pub(crate) operation: Option<Keyed>,
    pub(crate) is_recovery: bool,
    pub(crate) transaction: TransactionSlot,
    /// On a store with transactions, for a body that has not all arrived.
    pub(crate) reading: OnceCell<Rc<Reading>>,
    /// Steps take turns with it.
    pub(super) claim: Mutex<Option<Held>>,
    /// Those of earlier attempts, and of this one.
    pub(super) steps: Mutex<Option<Box<StepList>>>,
    pub(super) step_progress: Cell<StepProgress>,
    /// `Steps` or `Tx`, whichever was extracted. They exclude each other.
    pub(crate) way_of_working: OnceCell<&'static str>,
    /// Whether a receipt has been issued.
    pub(super) has_issued: OnceCell<Arc<AtomicBool>>,
    /// The layers so far: those with a key of their own, and those on the standard header. A
    /// request without that header passes the latter unseen, so they must not count for the former.
    pub(super) depths: [u8; 2],
    pub(super) is_handed_over: Cell<bool>,
    /// One context serves all the requests that pass an `Idempotency` without a key.
    pub(crate) is_shared: bool,
}

impl RequestContext {
    /// For a request without a key, inside this many other layers.
    #[inline]
    pub(super) fn new(settings: Rc<Settings>, mut depths: [u8; 2]) -> Self {
        let own = &mut depths[usize::from(settings.options.key.is_standard())];
        *own = own.saturating_add(1);
        Self {
            settings,
            marker: None,
            operation: None,
            is_recovery: false,
            transaction: TransactionSlot::default(),
            reading: OnceCell::new(),
            claim: Mutex::new(None),
            steps: Mutex::new(None),
            step_progress: Cell::new(StepProgress::None),
            way_of_working: OnceCell::new(),
            has_issued: OnceCell::new(),
            depths,
            is_handed_over: Cell::new(false),
            is_shared: false,
        }
    }

    pub(crate) fn shared(settings: Rc<Settings>) -> Self {
        Self { is_shared: true, ..Self::new(settings, [0; 2]) }
    }

    /// The innermost so far. The shared one travels as app data, which needs no allocation.
    pub(crate) fn of(request: &HttpRequest) -> Option<Rc<Self>> {
        request.extensions().get().or_else(|| request.app_data()).cloned()
    }

    /// The same, unless it is the shared one.
    #[inline]
    pub(crate) fn own(request: &HttpRequest) -> Option<Rc<Self>> {
        request.extensions().get::<Rc<Self>>().filter(|context| !context.is_shared).cloned()
    }

    /// Whether the stored steps, if any, are this request's. A large upload cannot be compared on the way in.
    pub(super) async fn owns_steps(&self, operation: &Keyed) -> bool {
        let digest = operation.upload.fingerprint().map(|fingerprint| fingerprint.digest);
        operation.upload.is_whole()
            || self
                .steps
                .lock()
                .await
                .as_ref()
                .is_none_or(|list| Some(list.fingerprint.digest) == digest)
    }

    pub(super) fn watch_upload(&self, request: &mut ServiceRequest) {
        // A webhook's fingerprint does not wait for its body.
        let is_whole = self.operation.as_ref().is_some_and(|operation| operation.upload.is_whole());
        if (!is_whole || self.settings.options.is_webhook())
            && let payload = request.take_payload()
            && !matches!(payload, Payload::None)
        {
            let reading = Rc::clone(self.reading.get_or_init(Rc::default));
            request.set_payload(into_payload(Watched::new(payload, Some(reading))));
        }
    }

    /// Leaves the request to a layer further in, which must release the claim.
    pub(super) fn hand_over(&self) -> Option<Held> {
        self.is_handed_over.set(true);
        self.claim.try_lock()?.take()
    }
}

/// Sees to it that the outcome is reported, and that after a panic or a forced shutdown whoever
/// still has the request keeps neither its claim nor its transaction.
pub(super) struct ContextGuard {
    pub(super) context: Rc<RequestContext>,
    pub(super) outcome: Outcome,
    has_reported: bool,
}

impl ContextGuard {
    #[inline]
    pub(super) fn enter(
        request: &ServiceRequest,
        context: RequestContext,
        outcome: Outcome,
    ) -> Self {
        let context = Rc::new(context);
        request.extensions_mut().insert(Rc::clone(&context));
        Self { context, outcome, has_reported: false }
    }

    /// Reports a keyed request's outcome once, unless a layer further in has.
    pub(super) fn report(&mut self, response: Option<&mut HttpResponse>) {
        let is_due = self.context.operation.is_some() && !self.context.is_handed_over.get();
        if !std::mem::replace(&mut self.has_reported, true) && is_due {
            self.context.settings.report(self.outcome, response);
        }
    }
}

impl Drop for ContextGuard {
    fn drop(&mut self) {
        self.context.transaction.close();
        drop(self.context.claim.try_lock().and_then(|mut claim| claim.take()));
        self.report(None);
    }
}
