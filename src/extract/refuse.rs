//! How an extractor fails.

use actix_web::{Error, HttpRequest, error::InternalError};

use crate::{
    engine::{context::RequestContext, refusal::Refusal},
    problem::{Cause, Problem},
};

/// The middleware's refusal, as an error.
pub(super) fn refuse(
    context: Option<&RequestContext>,
    cause: Cause,
    request: &HttpRequest,
) -> Error {
    let record_id = context.and_then(|context| Some(context.operation.as_ref()?.seal.id));
    let settings = context.map(|context| &*context.settings);
    let response = Refusal::from(cause.clone()).respond(settings, record_id, request);
    InternalError::from_response(Problem { cause, record_id }, response).into()
}
