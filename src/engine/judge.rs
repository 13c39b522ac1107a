//! What becomes of a claimed request's response.

use std::time::Duration;

use actix_web::{HttpRequest, dev::ServiceResponse, http::StatusCode, web::Bytes};

use super::{Disposition, OutcomeKind, Position, attempt::Evidence, capture::capture};
use crate::record::{Record, Reply};

/// The outcome, with the sealed record and its TTL if there is one. Without one, an `Unknown`
/// leaves the trace, and any other kind releases the key.
pub(super) struct Verdict {
    pub(super) kind: OutcomeKind,
    pub(super) record: Option<(Bytes, Duration)>,
}

impl From<OutcomeKind> for Verdict {
    fn from(kind: OutcomeKind) -> Self {
        Self { kind, record: None }
    }
}

pub(super) async fn judge(
    position: &Position,
    scope: &str,
    evidence: &Evidence,
    response: &mut ServiceResponse,
) -> Verdict {
    let (settings, options, id) =
        (&position.settings, &position.settings.options, &evidence.seal.id);
    let Some(marker) = position.marker_for(response.request()) else {
        return OutcomeKind::Unprotected.into();
    };
    let came_late = settings.scope.came_late(scope, response.request()).await;
    if came_late {
        log::error!(
            "record {id} on {:?}: the scope appeared only inside the idempotency middleware, so \
             retries get 410 instead of the response. Wrap authentication after `Idempotency` \
             so that it runs first. Or mark the route with `.wrap(Idempotent)` inside it, as a \
             scope from a path parameter needs too",
            route(response.request())
        );
    } else if scope.is_empty() {
        log::warn!(
            "record {id} on {:?}: the request has no scope, so a retry will run again. If an \
             extractor authenticates this route, name it in `scope_from`",
            route(response.request())
        );
        return OutcomeKind::Unprotected.into();
    }

    let (status, chosen) = (response.status(), response.response().extensions().get().copied());
    match chosen {
        Some(Disposition::Record) => {}
        None if (options.record_if)(status) => {}
        None | Some(Disposition::Release) => return OutcomeKind::Released.into(),
        Some(Disposition::Unknown) => return OutcomeKind::Unknown.into(),
    }
    // Before the upload is looked at, since a streamed response may be what reads it.
    let body = match came_late {
        true => None,
        false => Some(capture(response.response_mut(), options.max_response_size).await),
    };
    let fingerprint = evidence.upload.finish().await;
    if fingerprint.is_none() && chosen.is_none() && !is_success(status) {
        return OutcomeKind::Released.into();
    }

    let head = response.response().head();
    let (reply, kind) = match &body {
        None => (Reply::Done, OutcomeKind::NotKept),
        Some(Ok(body)) if fingerprint.is_some() => {
            (Reply::kept(response.request().head(), head, body), OutcomeKind::Recorded)
        }
        Some(body) => {
            let reason = body.as_ref().err().unwrap_or(&"came before the end of the upload");
            log::warn!("record {id}: the response {reason}, so retries get 410");
            (Reply::not_kept(head), OutcomeKind::NotKept)
        }
    };
    match evidence.seal.close(&Record { fingerprint, credentials: evidence.credentials, reply }) {
        Ok(sealed) => Verdict { kind, record: Some((sealed, marker.ttl.unwrap_or(options.ttl))) },
        Err(error) => {
            log::error!("cannot seal record {id}: {error}");
            OutcomeKind::Unknown.into()
        }
    }
}

/// For logs. The path itself is the caller's text.
pub(crate) fn route(request: &HttpRequest) -> String {
    request.match_pattern().unwrap_or_default()
}

pub(super) fn is_success(status: StatusCode) -> bool {
    status.is_success() || status.is_redirection()
}
