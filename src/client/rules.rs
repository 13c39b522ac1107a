//! Whether an attempt is worth repeating, and how long the server asks to wait.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::StatusCode;
use reqwest::Response;
use reqwest_middleware::{Error, Result};

/// How one attempt ended, as [`retry_if`](super::IdempotentRetry::retry_if) sees it.
#[derive(Debug)]
pub struct Attempt<'a>(&'a Result<(Response, Option<Bytes>)>);

impl<'a> Attempt<'a> {
    pub(super) fn new(result: &'a Result<(Response, Option<Bytes>)>) -> Self {
        Self(result)
    }

    /// The response, if one came.
    pub fn response(&self) -> Option<&'a Response> {
        self.0.as_ref().ok().map(|(response, _)| response)
    }

    /// The response's status, if one came.
    pub fn status(&self) -> Option<StatusCode> {
        self.response().map(Response::status)
    }

    /// The response's body, if it was read: that of a 4xx or 5xx up to the buffer's size, and any
    /// whose declared size fits.
    pub fn body(&self) -> Option<&'a [u8]> {
        self.0.as_ref().ok()?.1.as_deref()
    }

    /// The error, if no whole response came.
    pub fn error(&self) -> Option<&'a Error> {
        self.0.as_ref().err()
    }

    /// The default rule: a network error, a timeout, a 5xx, a 429, or a 409 whose code is
    /// `request_in_progress`.
    pub fn is_retryable(&self) -> bool {
        match self.0.as_ref().map(|(response, _)| response.status()) {
            Ok(StatusCode::TOO_MANY_REQUESTS) => true,
            Ok(StatusCode::CONFLICT) => {
                self.code().is_some_and(|code| code == "request_in_progress")
            }
            Ok(status) => status.is_server_error(),
            Err(Error::Reqwest(error)) => !error.is_builder() && !error.is_redirect(),
            Err(Error::Middleware(_)) => false,
        }
    }

    fn code(&self) -> Option<String> {
        #[derive(serde::Deserialize)]
        struct Problem {
            code: String,
        }
        Some(serde_json::from_slice::<Problem>(self.body()?).ok()?.code)
    }

    pub(super) fn is_replay(&self) -> bool {
        ["idempotency-replayed", "idempotent-replayed"]
            .into_iter()
            .any(|name| self.header(name).is_some_and(|value| value.eq_ignore_ascii_case("true")))
    }

    /// Zero if the server names no time.
    pub(super) fn retry_after(&self) -> Duration {
        let date = |name| httpdate::parse_http_date(self.header(name)?).ok();
        let seconds = self.header("retry-after").and_then(|text| {
            // Too many digits is a very long time, not none.
            let is_number = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
            is_number.then(|| Duration::from_secs(text.parse().unwrap_or(u64::MAX)))
        });
        // A date is by the server's clock, so measure it from the server's `Date`.
        let until = || {
            date("retry-after")?.duration_since(date("date").unwrap_or_else(SystemTime::now)).ok()
        };
        seconds.or_else(until).unwrap_or_default()
    }

    fn header(&self, name: &str) -> Option<&'a str> {
        self.response()?.headers().get(name)?.to_str().ok()
    }
}
