//! A place where a request meets the engine: an `Idempotency`, or a `.wrap(Idempotent)`.

use std::{rc::Rc, time::Duration};

use actix_web::HttpRequest;
use futures_util::lock::Mutex;

use super::{
    context::{Keyed, RequestContext},
    marker::Idempotent,
    outcome::Outcome,
    route::Route,
    settings::Settings,
};
use crate::{
    key::Place,
    operation::{held::Held, shutdown::Running},
    record::StepList,
};

pub(crate) struct Layer {
    pub(crate) settings: Rc<Settings>,
    pub(crate) marker: Option<Idempotent>,
    /// `None` for a request without a key, too.
    pub(crate) route: Option<&'static Route>,
    /// What the next layer further out has left in the request.
    pub(crate) outer: Option<Rc<RequestContext>>,
}

impl Layer {
    /// The TTL, as far as it is known on the way in.
    pub(super) fn ttl(&self, request: &HttpRequest) -> Duration {
        self.settings.ttl(Idempotent::find(self.marker, request))
    }

    /// `None` during a shutdown, unless a layer further out has let the request in.
    pub(super) fn enter(&self) -> Option<Running> {
        match self.outer.as_ref().is_some_and(|outer| outer.operation.is_some()) {
            true => Some(Running::new()),
            false => self.settings.gate.enter(),
        }
    }

    pub(super) fn place(&self) -> Place {
        let is_standard_header = self.settings.options.key.is_standard();
        let depth = self.depths()[usize::from(is_standard_header)];
        Place { depth, is_marker: self.marker.is_some(), is_standard_header }
    }

    #[inline]
    pub(super) fn context(
        &self,
        operation: Option<Keyed>,
        claim: Option<Held>,
        steps: Option<Box<StepList>>,
        outcome: &Outcome,
    ) -> RequestContext {
        RequestContext {
            marker: self.marker,
            operation,
            is_recovery: outcome.is_recovery,
            claim: Mutex::new(claim),
            steps: Mutex::new(steps),
            ..RequestContext::new(Rc::clone(&self.settings), self.depths())
        }
    }

    fn depths(&self) -> [u8; 2] {
        self.outer.as_ref().map_or([0; 2], |outer| outer.depths)
    }
}
