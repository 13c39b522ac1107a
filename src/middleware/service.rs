//! The one actix service behind all of the crate's middleware, and its future.

use std::{
    any::Any,
    cell::Cell,
    future::{Ready, ready},
    pin::Pin,
    rc::Rc,
    task::{Context, Poll},
};

use actix_service::{Service, forward_ready};
use actix_web::{
    Error, HttpMessage,
    body::{BoxBody, MessageBody},
    dev::{Extensions, ServiceRequest, ServiceResponse},
};
use pin_project_lite::pin_project;

use crate::boxed::boxed;
use crate::engine::{
    context::RequestContext,
    detach::Detachable,
    key_source::{KeySource, Lookup, takes_part},
    layer::Layer,
    marker::{Idempotent, route},
    required,
    route::KnownRoutes,
    serve::serve,
    settings::Settings,
};

pub struct Middleware<S> {
    service: Rc<S>,
    kind: Kind,
    routes: KnownRoutes,
    has_complained: Cell<bool>,
}

pub(super) enum Kind {
    Idempotency(Entrance),
    Marker(Idempotent),
    RequireKey,
}

/// One worker's `Idempotency`.
pub(super) struct Entrance {
    shared: Rc<RequestContext>,
    /// Holds `shared`.
    app_data: Rc<Extensions>,
    /// Then it counts in the record ids of layers further in, even without a key.
    has_own_key_rules: bool,
}

impl Entrance {
    pub(super) fn new(settings: &Settings) -> Self {
        let (options, mut app_data) = (&settings.options, Extensions::new());
        let shared = Rc::new(RequestContext::shared(Rc::new(settings.clone())));
        app_data.insert(Rc::clone(&shared));
        Self {
            has_own_key_rules: !options.key.is_standard() || options.error_handler.is_some(),
            shared,
            app_data: Rc::new(app_data),
        }
    }

    #[inline]
    fn needs_own_context(&self, request: &ServiceRequest) -> bool {
        // Any request may open a transaction.
        self.shared.settings.has_transactions
            || (self.has_own_key_rules && takes_part(request.method()))
    }

    /// Leaves the settings in a request without a key. Middleware further in may add one.
    #[inline]
    fn leave_settings(&self, request: &mut ServiceRequest) {
        // actix panics on new app data while the request has a clone. Only after routing can it.
        if request.match_info().unprocessed().is_empty() {
            request.extensions_mut().insert(Rc::clone(&self.shared));
        } else {
            request.add_data_container(Rc::clone(&self.app_data));
        }
    }
}

/// What `Transform::new_transform` returns.
pub(super) type Started<S> = Ready<Result<Middleware<S>, ()>>;

impl Kind {
    pub(super) fn around<S>(self, service: S) -> Started<S> {
        ready(Ok(Middleware {
            service: Rc::new(service),
            kind: self,
            routes: KnownRoutes::default(),
            has_complained: Cell::new(false),
        }))
    }
}

/// Implements `Transform` for a type, given how it starts around a service.
macro_rules! transform {
    (impl$(<$generic:ident: $bound:path>)? for $type:ty, |$this:ident, $service:ident| $start:expr) => {
        impl<S, B $(, $generic: $bound)?> actix_service::Transform<S, actix_web::dev::ServiceRequest> for $type
        where
            S: actix_service::Service<
                    actix_web::dev::ServiceRequest,
                    Response = actix_web::dev::ServiceResponse<B>,
                    Error = actix_web::Error,
                > + 'static,
            B: actix_web::body::MessageBody + 'static,
        {
            type Response = actix_web::dev::ServiceResponse;
            type Error = actix_web::Error;
            type Transform = super::service::Middleware<S>;
            type InitError = ();
            type Future = super::service::Started<S>;

            fn new_transform(&self, $service: S) -> Self::Future {
                let $this = self;
                $start
            }
        }
    };
}
pub(super) use transform;

transform!(impl for Idempotent, |marker, service| Kind::Marker(*marker).around(service));

impl<S, B> Service<ServiceRequest> for Middleware<S>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error> + 'static,
    B: MessageBody + 'static,
{
    /// Not an `EitherBody`, so that middleware further out that names `BoxBody` still compiles.
    type Response = ServiceResponse;
    type Error = Error;
    type Future = MiddlewareFuture<S::Future>;

    forward_ready!(service);

    #[inline]
    fn call(&self, mut request: ServiceRequest) -> Self::Future {
        let Kind::Idempotency(entrance) = &self.kind else {
            return self.call_inside(request);
        };
        let lookup = entrance.shared.settings.options.look_up_key(request.head());
        let outer = RequestContext::own(request.request());
        if matches!((&lookup, &outer), (Lookup::Absent, None))
            && !entrance.needs_own_context(&request)
        {
            entrance.leave_settings(&mut request);
            return self.pass(request);
        }
        self.serve(Rc::clone(&entrance.shared.settings), None, outer, lookup, request)
    }
}

impl<S, B> Middleware<S>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error> + 'static,
    B: MessageBody + 'static,
{
    /// For the marker and `RequireKey`, which get their settings from an `Idempotency` further out.
    fn call_inside(&self, request: ServiceRequest) -> MiddlewareFuture<S::Future> {
        let outer = RequestContext::of(request.request());
        if outer.is_none() {
            self.tell_of_missing_wrap(&request);
        }
        let Kind::Marker(marker) = self.kind else {
            return self.require_key(outer, request);
        };
        let Some(outer) = outer else {
            return self.pass(request);
        };
        match outer.settings.options.look_up_key(request.head()) {
            Lookup::Absent if outer.is_shared => self.pass(request),
            lookup => {
                self.serve(Rc::clone(&outer.settings), Some(marker), Some(outer), lookup, request)
            }
        }
    }

    fn serve(
        &self,
        settings: Rc<Settings>,
        marker: Option<Idempotent>,
        outer: Option<Rc<RequestContext>>,
        lookup: Lookup,
        request: ServiceRequest,
    ) -> MiddlewareFuture<S::Future> {
        let lookup = if settings.options.claims_at(marker) { lookup } else { Lookup::Absent };
        let may_have_key = !matches!(lookup, Lookup::Absent);
        let route = may_have_key.then(|| self.routes.of(request.request())).flatten();
        let layer = Layer { settings, marker, route, outer };
        let future = boxed(|| serve(layer, lookup, request, Rc::clone(&self.service)));
        MiddlewareFuture::Boxed { future: Detachable::new(future, may_have_key) }
    }

    #[inline]
    fn pass(&self, request: ServiceRequest) -> MiddlewareFuture<S::Future> {
        MiddlewareFuture::Straight { future: self.service.call(request) }
    }

    fn require_key(
        &self,
        context: Option<Rc<RequestContext>>,
        request: ServiceRequest,
    ) -> MiddlewareFuture<S::Future> {
        if required::is_met(context.as_deref(), &request) {
            return self.pass(request);
        }
        let check = required::check(context, request, Rc::clone(&self.service));
        MiddlewareFuture::Boxed { future: Detachable::new(Box::pin(check), false) }
    }

    fn tell_of_missing_wrap(&self, request: &ServiceRequest) {
        let has_key = matches!(KeySource::Standard.look_up(request.head()), Lookup::Found(_));
        if has_key && takes_part(request.method()) && !self.has_complained.replace(true) {
            let route = route(request.request());
            log::error!(
                "no `Idempotency` is wrapped around the marker or `RequireKey` of the route {route:?}"
            );
        }
    }
}

pin_project! {
    #[project = Projection]
    pub enum MiddlewareFuture<F> {
        /// Past the engine, with nothing allocated.
        Straight { #[pin] future: F },
        Boxed { future: Detachable<Result<ServiceResponse, Error>> },
    }
}

type Poller<F, B> = fn(Pin<&mut F>, &mut Context<'_>) -> Poll<Result<ServiceResponse<B>, Error>>;

impl<F, B> Future for MiddlewareFuture<F>
where
    F: Future<Output = Result<ServiceResponse<B>, Error>> + 'static,
    B: MessageBody + 'static,
{
    type Output = Result<ServiceResponse, Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        match self.project() {
            // Most services' bodies are boxed already, and their response need not be moved.
            Projection::Straight { future } => {
                let poll: &dyn Any = &(F::poll as Poller<F, B>);
                match poll.downcast_ref::<Poller<F, BoxBody>>() {
                    Some(poll) => poll(future, cx),
                    None => future.poll(cx).map_ok(ServiceResponse::map_into_boxed_body),
                }
            }
            Projection::Boxed { future } => Pin::new(future).poll(cx),
        }
    }
}
