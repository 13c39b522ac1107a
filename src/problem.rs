//! The middleware's refusals.

use std::fmt;

use actix_web::{
    HttpResponse, ResponseError,
    http::{
        StatusCode,
        header::{CONTENT_TYPE, HeaderValue, LOCATION, RETRY_AFTER},
    },
};
use serde::Serialize;

use crate::{key::InvalidKey, store::RecordId};

/// A refusal: the handler was not run. It tells nothing of the key, the scope or the store.
///
/// [`error_response`](ResponseError::error_response) gives its default form, in
/// `application/problem+json`. [`Builder::error_handler`](crate::Builder::error_handler) sets
/// another.
#[derive(Clone, Debug)]
pub struct Problem {
    pub(crate) cause: Cause,
    pub(crate) record_id: Option<RecordId>,
}

#[derive(Clone, Debug)]
pub(crate) enum Cause {
    InvalidKey(InvalidKey),
    MissingKey,
    NoScope,
    CredentialsChanged,
    InProgress,
    NotKept { status: Option<StatusCode>, location: Option<HeaderValue> },
    OutcomeUnknown,
    KeyReused,
    StoreUnavailable,
}

impl Cause {
    pub(crate) fn status_and_code(&self) -> (StatusCode, &'static str) {
        match self {
            Self::InvalidKey(_) => (StatusCode::BAD_REQUEST, "invalid_key"),
            Self::MissingKey => (StatusCode::BAD_REQUEST, "missing_key"),
            Self::NoScope => (StatusCode::FORBIDDEN, "no_scope"),
            Self::CredentialsChanged => (StatusCode::FORBIDDEN, "credentials_changed"),
            Self::InProgress => (StatusCode::CONFLICT, "request_in_progress"),
            Self::NotKept { .. } => (StatusCode::GONE, "response_not_kept"),
            Self::OutcomeUnknown => (StatusCode::GONE, "outcome_unknown"),
            Self::KeyReused => (StatusCode::UNPROCESSABLE_ENTITY, "key_reused"),
            Self::StoreUnavailable => (StatusCode::SERVICE_UNAVAILABLE, "store_unavailable"),
        }
    }
}

impl Problem {
    /// The refusal's stable name, such as `key_reused`.
    pub fn code(&self) -> &'static str {
        self.cause.status_and_code().1
    }

    /// The refusal's HTTP status.
    pub fn status(&self) -> StatusCode {
        self.cause.status_and_code().0
    }

    /// The operation, unless the key was missing or invalid.
    pub fn record_id(&self) -> Option<RecordId> {
        self.record_id
    }

    /// For `response_not_kept`: the first response's status, where it may be told.
    pub fn original_status(&self) -> Option<StatusCode> {
        match self.cause {
            Cause::NotKept { status, .. } => status,
            _ => None,
        }
    }

    fn location(&self) -> Option<&HeaderValue> {
        match &self.cause {
            Cause::NotKept { location, .. } => location.as_ref(),
            _ => None,
        }
    }

    /// Adds the headers that clients act on, unless the response has its own.
    pub(crate) fn add_headers(&self, response: &mut HttpResponse) {
        let (name, value) = match (&self.cause, self.location()) {
            (Cause::InProgress | Cause::StoreUnavailable, _) => (RETRY_AFTER, HeaderValue::from(1)),
            (_, Some(location)) => (LOCATION, location.clone()),
            _ => return,
        };
        if !response.headers().contains_key(&name) {
            response.headers_mut().insert(name, value);
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match &self.cause {
            Cause::InvalidKey(cause) => return cause.fmt(f),
            Cause::MissingKey => "This request needs an idempotency key.",
            Cause::NoScope => "The caller is not known, so this request cannot be protected against repeats.",
            Cause::CredentialsChanged => {
                "The operation has already run or begun, with other credentials. Only those get its response."
            }
            Cause::InProgress => "A request with this key is still running. Retry with the same key.",
            Cause::NotKept { .. } => "The operation has already run, but its response was not kept.",
            Cause::OutcomeUnknown => {
                "An earlier attempt was interrupted. The operation may or may not have taken effect."
            }
            Cause::KeyReused => "This key was already used for a different request.",
            Cause::StoreUnavailable => "The request cannot be carried out just now. Retry with the same key.",
        })
    }
}

impl std::error::Error for Problem {}

impl ResponseError for Problem {
    fn status_code(&self) -> StatusCode {
        self.status()
    }

    fn error_response(&self) -> HttpResponse {
        #[derive(Serialize)]
        struct Body<'a> {
            title: Option<&'a str>,
            status: u16,
            code: &'a str,
            detail: String,
            #[serde(skip_serializing_if = "Option::is_none")]
            record_id: Option<String>,
            #[serde(skip_serializing_if = "Option::is_none")]
            original_status: Option<u16>,
            #[serde(skip_serializing_if = "Option::is_none")]
            location: Option<&'a str>,
        }

        let mut response = HttpResponse::build(self.status())
            .insert_header((CONTENT_TYPE, "application/problem+json"))
            .json(Body {
                title: self.status().canonical_reason(),
                status: self.status().as_u16(),
                code: self.code(),
                detail: self.to_string(),
                record_id: self.record_id.map(|id| id.to_string()),
                original_status: self.original_status().map(u16::from),
                location: self.location().and_then(|value| value.to_str().ok()),
            });
        self.add_headers(&mut response);
        response
    }
}
