//! The client half: a [reqwest-middleware](reqwest_middleware) layer that retries safely.
//!
//! ```no_run
//! use actix_web_idempotency::client::IdempotentRetry;
//! use reqwest_middleware::ClientBuilder;
//!
//! # async fn order() -> reqwest_middleware::Result<()> {
//! let client = ClientBuilder::new(reqwest::Client::new()).with(IdempotentRetry::default()).build();
//! let response = client.post("http://127.0.0.1:8080/orders").body("{}").send().await?;
//! # Ok(()) }
//! ```

mod body;
mod operation;
mod redirects;
mod rules;

use std::{fmt, sync::Arc, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use http::{Extensions, HeaderName, HeaderValue, Method};
use reqwest::{Request, Response};
use reqwest_middleware::{Middleware, Next};
use tokio::time::{Instant, sleep, timeout};

use self::{operation::Failure, redirects::Redirects};
pub use self::{
    operation::{Operation, RetryError},
    rules::Attempt,
};

const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");

type Rule = Arc<dyn Fn(&Attempt<'_>) -> bool + Send + Sync>;

/// Gives each POST, PUT, PATCH and DELETE one `Idempotency-Key`, and repeats the same bytes until
/// the answer is final. A key that the caller set is kept.
///
/// It retries a network error, a timeout, a 5xx, a 429, and a 409 whose code is
/// `request_in_progress`. A replayed response is always final. Waits double, with jitter, and are
/// never shorter than a `Retry-After`.
///
/// reqwest follows redirects below this layer, and sends the key on to the new address, even to
/// another host. To prevent that, build the client with `redirect(Policy::none())`.
///
/// The last response has an [`Operation`] in its extensions. The last error is a [`RetryError`].
#[derive(Clone)]
#[must_use]
pub struct IdempotentRetry {
    header: Option<HeaderName>,
    rule: Rule,
    max_attempts: u32,
    deadline: Duration,
    backoff: ExponentialBuilder,
    max_buffer_size: usize,
}

impl Default for IdempotentRetry {
    fn default() -> Self {
        Self {
            header: Some(IDEMPOTENCY_KEY),
            rule: Arc::new(|attempt| attempt.is_retryable()),
            max_attempts: 8,
            deadline: Duration::from_secs(120),
            backoff: ExponentialBuilder::new().with_jitter().without_max_times(),
            max_buffer_size: 16 << 20,
        }
        .backoff(Duration::from_millis(200), Duration::from_secs(10))
    }
}

impl IdempotentRetry {
    /// For a server that honours no keys: none is added, and only a 429 is retried.
    ///
    /// A write that was redirected is not sent again. reqwest hides one case, a write without a body
    /// that is redirected to its own URL. For a server that does that, turn redirects off.
    pub fn without_keys() -> Self {
        Self { header: None, ..Self::default() }
            .retry_if(|attempt| attempt.status() == Some(http::StatusCode::TOO_MANY_REQUESTS))
    }

    /// Sets the most attempts for one operation, the first included. The default is 8.
    pub fn max_attempts(mut self, attempts: u32) -> Self {
        self.max_attempts = attempts;
        self
    }

    /// Sets the most time for one operation's attempts and waits. The default is two minutes.
    ///
    /// Give the `reqwest::Client` a shorter timeout too, or one hung attempt takes all of this.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.deadline = deadline;
        self
    }

    /// Sets the first wait, and the wait at which doubling stops. Jitter adds up to as much again.
    /// The defaults are 200 ms and 10 s.
    pub fn backoff(mut self, first: Duration, longest: Duration) -> Self {
        self.backoff = self.backoff.with_min_delay(first).with_max_delay(longest);
        self
    }

    /// Replaces the rule for what is retried. [`Attempt::is_retryable`] is the default one.
    pub fn retry_if(mut self, rule: impl Fn(&Attempt<'_>) -> bool + Send + Sync + 'static) -> Self {
        self.rule = Arc::new(rule);
        self
    }

    /// Sends the key in this header instead of `Idempotency-Key`.
    pub fn header(mut self, name: HeaderName) -> Self {
        self.header = Some(name);
        self
    }

    /// Sets how much of a body is held in memory. The default is 16 MiB.
    ///
    /// A larger streamed request is sent once, with its key and without the deadline. A response
    /// of a known size up to this is read before it is returned, so that one that breaks off is
    /// retried.
    pub fn max_buffer_size(mut self, bytes: usize) -> Self {
        self.max_buffer_size = bytes;
        self
    }

    fn give_key(&self, request: &mut Request) -> Option<HeaderValue> {
        let name = self.header.as_ref()?;
        let is_write = matches!(
            *request.method(),
            Method::POST | Method::PUT | Method::PATCH | Method::DELETE
        );
        if is_write && !request.headers().contains_key(name) {
            let key = uuid::Uuid::new_v4().to_string().try_into().ok()?;
            request.headers_mut().insert(name, key);
        }
        request.headers().get(name).cloned()
    }

    async fn send(
        &self,
        mut request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
        attempts: &mut u32,
    ) -> Result<Response, Failure> {
        body::buffer_request(&mut request, self.max_buffer_size).await?;
        let (started, mut waits) = (Instant::now(), self.backoff.build());
        let time_left = || self.deadline.saturating_sub(started.elapsed());
        let has_key = self.header.as_ref().is_some_and(|name| request.headers().contains_key(name));
        let is_unguarded_write = !has_key && !request.method().is_safe();
        // A method that takes no key and is not safe must not run twice.
        let is_repeatable = self.header.is_none() || !is_unguarded_write;
        loop {
            *attempts += 1;
            let Some(mut copy) = request.try_clone() else {
                return Ok(next.run(request, extensions).await?);
            };
            let mut redirects = is_unguarded_write.then(|| Redirects::of(&mut copy));
            let exchange = async {
                let sending = next.clone().run(copy, extensions);
                let response = match &mut redirects {
                    Some(redirects) => redirects.watch(sending).await?,
                    None => sending.await?,
                };
                body::buffer_response(response, self.max_buffer_size).await
            };
            // An earlier attempt's response would hide that this one may have run.
            let result = timeout(time_left(), exchange).await.map_err(|_| Failure::Deadline)?;

            let attempt = Attempt::new(&result);
            // The answer is then not the write's own, which may have worked.
            let was_redirected = redirects.is_some_and(|redirects| redirects.were_followed);
            let wanted =
                is_repeatable && !was_redirected && !attempt.is_replay() && (self.rule)(&attempt);
            let wait = waits.next().map(|wait| wait.saturating_add(attempt.retry_after()));
            let result = result.map(|(response, _)| response).map_err(Failure::from);
            match wait {
                Some(wait) if wanted && *attempts < self.max_attempts && wait < time_left() => {
                    drop(result);
                    sleep(wait).await;
                }
                _ => return result,
            }
        }
    }
}

#[async_trait::async_trait]
impl Middleware for IdempotentRetry {
    async fn handle(
        &self,
        mut request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> reqwest_middleware::Result<Response> {
        let mut operation = Operation { key: self.give_key(&mut request), attempts: 0 };
        match self.send(request, extensions, next, &mut operation.attempts).await {
            Ok(mut response) => {
                response.extensions_mut().insert(operation);
                Ok(response)
            }
            Err(failure) => {
                Err(reqwest_middleware::Error::middleware(RetryError { operation, failure }))
            }
        }
    }
}

impl fmt::Debug for IdempotentRetry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("IdempotentRetry")
            .field("max_attempts", &self.max_attempts)
            .field("deadline", &self.deadline)
            .finish_non_exhaustive()
    }
}
