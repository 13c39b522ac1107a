//! What becomes of a claimed request's response.

use actix_web::http::StatusCode;

use super::{marker::Disposition, settings::Options};

/// All that the decision rests on.
#[derive(Clone, Copy)]
pub(super) struct Facts {
    pub(super) status: StatusCode,
    /// What the handler asked for.
    pub(super) chosen: Option<Disposition>,
    pub(super) source: Source,
    pub(super) has_upload_ended: bool,
}

/// Where the answer came from.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Source {
    /// A marked route, for a known caller.
    Protected,
    /// A marked route, for nobody.
    NoScope,
    Unmarked,
    /// An `Err` of inner middleware, which does not tell the route.
    Error,
}

pub(super) fn decide(facts: Facts, options: &Options) -> Disposition {
    let Facts { status, chosen, source, has_upload_ended } = facts;
    match (source, chosen) {
        (Source::Error, _) if status.is_server_error() => Disposition::Unknown,
        (Source::Unmarked | Source::NoScope | Source::Error, _) => Disposition::Release,
        (Source::Protected, Some(chosen)) => chosen,
        _ if (options.record_if)(status) && (has_upload_ended || is_success(status)) => {
            Disposition::Record
        }
        _ => Disposition::Release,
    }
}

pub(super) fn is_success(status: StatusCode) -> bool {
    status.is_success() || status.is_redirection()
}
