//! The future of a request through any of the crate's middleware.

use std::{
    pin::Pin,
    rc::Rc,
    task::{Context, Poll},
};

use actix_web::{
    Error,
    body::MessageBody,
    dev::{Service, ServiceRequest, ServiceResponse},
};
use pin_project_lite::pin_project;

use crate::engine::{self, Position, detach::Detachable};

pin_project! {
    #[project = Projection]
    pub enum Passage<F> {
        /// Past the engine, with nothing allocated.
        Straight { #[pin] future: F },
        Boxed { future: Detachable<Result<ServiceResponse, Error>> },
    }
}

impl<F> Passage<F> {
    pub(super) fn through_engine<S, B>(
        service: &Rc<S>,
        request: ServiceRequest,
        position: Position,
        may_have_key: bool,
    ) -> Self
    where
        S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error> + 'static,
        B: MessageBody + 'static,
    {
        let outlives_client = may_have_key && position.claims();
        let future = Box::pin(engine::serve(position, request, Rc::clone(service)));
        Self::Boxed { future: Detachable::new(future, outlives_client) }
    }
}

impl<F: Future<Output = Result<ServiceResponse<B>, Error>>, B: MessageBody + 'static> Future
    for Passage<F>
{
    /// Not an `EitherBody`, so that middleware further out that names `BoxBody` still compiles.
    type Output = Result<ServiceResponse, Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        match self.project() {
            Projection::Straight { future } => {
                future.poll(cx).map_ok(ServiceResponse::map_into_boxed_body)
            }
            Projection::Boxed { future } => Pin::new(future).poll(cx),
        }
    }
}
