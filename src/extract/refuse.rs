//! How an extractor fails.

use std::fmt::Display;

use actix_web::{Error, HttpRequest, HttpResponse, error::InternalError};

use crate::{
    engine::{
        context::RequestContext,
        key_source::{KeySource, Lookup, takes_part},
        marker::{Disposition, Idempotent, route},
        refusal::Refusal,
    },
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

/// The app's own mistake. The cause goes to the log, not to the client.
pub(super) fn misuse(extractor: &str, cause: impl Display) -> Error {
    log::error!("cannot extract `{extractor}`: {cause}");
    let mut response = HttpResponse::InternalServerError().body("The server is set up wrongly.");
    // The handler has not run.
    response.extensions_mut().insert(Disposition::Release);
    InternalError::from_response(cause.to_string(), response).into()
}

/// A rollback would undo a step that counts as finished.
pub(super) fn keep_steps_and_tx_apart(
    context: &RequestContext,
    extractor: &'static str,
) -> Result<(), Error> {
    if context.is_shared || *context.way_of_working.get_or_init(|| extractor) == extractor {
        return Ok(());
    }
    Err(misuse(
        extractor,
        "a handler cannot take both `Steps` and `Tx`. Run the steps first, then use a `Receipt`",
    ))
}

/// Such an extractor shows that the route was meant to be protected.
pub(super) fn tell_if_unprotected(
    extractor: &str,
    context: Option<&RequestContext>,
    request: &HttpRequest,
) {
    let options = context.map(|context| &context.settings.options);
    let has_key = matches!(
        options.map_or(&KeySource::Standard, |options| &options.key).look_up(request.head()),
        Lookup::Found(_)
    );
    let fault = match context {
        _ if !(has_key || context.is_some_and(|context| context.operation.is_some()))
            || !takes_part(request.method()) =>
        {
            return;
        }
        None => "no `Idempotency` is wrapped around it",
        Some(context) if Idempotent::find(context.marker, request).is_none() => {
            "it has no `Idempotent` marker"
        }
        Some(_) => return,
    };
    log::error!(
        "the route {:?} takes `{extractor}`, but is not protected: {fault}",
        route(request)
    );
}
