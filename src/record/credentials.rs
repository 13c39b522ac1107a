//! What a request proved about its sender, beside its scope.

use actix_web::http::header::{AUTHORIZATION, COOKIE, HeaderMap, HeaderName};
use serde::{Deserialize, Serialize};

use crate::digest;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Credentials {
    pub(super) tokens: Tokens,
    /// Apart from the tokens, since a proxy may set a client's first cookie between two attempts.
    pub(super) cookies: Option<[u8; 32]>,
}

/// The credential headers other than `Cookie`.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Tokens {
    /// The app has authenticated the caller, so they do not matter.
    Verified,
    Absent,
    Digest(#[serde(with = "serde_bytes")] [u8; 32]),
}

impl Credentials {
    pub(crate) const VERIFIED: Self = Self { tokens: Tokens::Verified, cookies: None };

    /// These, and whatever more a retry that repeats them has shown. It never gets shorter.
    pub(crate) fn and(self, retry: Self) -> Self {
        let tokens = if self.tokens == Tokens::Absent { retry.tokens } else { self.tokens };
        Self { tokens, cookies: self.cookies.or(retry.cookies) }
    }

    /// Whether `retry` repeats all that these had.
    pub(crate) fn are_repeated_by(&self, retry: &Self) -> bool {
        (self.tokens == Tokens::Absent || self.tokens == retry.tokens)
            && (self.cookies.is_none() || self.cookies == retry.cookies)
    }
}

#[derive(Clone)]
pub(crate) struct CredentialHeaders {
    /// Sorted.
    names: Vec<HeaderName>,
    is_default: bool,
}

impl Default for CredentialHeaders {
    fn default() -> Self {
        let names = vec![AUTHORIZATION, COOKIE, HeaderName::from_static("x-api-key")];
        Self { names, is_default: true }
    }
}

impl CredentialHeaders {
    pub(crate) fn new(sorted_names: Vec<HeaderName>) -> Self {
        Self { names: sorted_names, is_default: false }
    }

    pub(crate) fn read(&self, headers: &HeaderMap) -> Credentials {
        let tokens = tokens(headers, self.names.iter().filter(|name| **name != COOKIE));
        let has_cookies = headers.contains_key(COOKIE) && self.names.contains(&COOKIE);
        Credentials { tokens, cookies: has_cookies.then(|| cookies(headers)) }
    }

    /// Version 1 has one digest, in which cookies count only if the app named them.
    pub(crate) fn read_as_version_1(&self, headers: &HeaderMap) -> Credentials {
        let names = self.names.iter().filter(|name| !self.is_default || **name != COOKIE);
        Credentials { tokens: tokens(headers, names), cookies: None }
    }
}

fn tokens<'a>(headers: &HeaderMap, names: impl Iterator<Item = &'a HeaderName>) -> Tokens {
    digest::of_headers(b'A', headers, names).map_or(Tokens::Absent, Tokens::Digest)
}

/// HTTP/2 splits the header, and a cookie jar may list its cookies in any order.
fn cookies(headers: &HeaderMap) -> [u8; 32] {
    let lines = headers.get_all(COOKIE).map(|value| value.as_bytes());
    let mut cookies: Vec<_> =
        lines.flat_map(|line| line.split(|&byte| byte == b';')).map(<[u8]>::trim_ascii).collect();
    // Stable: of two cookies with one name, the app reads the first.
    cookies.sort_by_key(|cookie| cookie.split(|&byte| byte == b'=').next());
    digest::finish(digest::of_fields(b'K', &cookies))
}
