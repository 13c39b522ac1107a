//! Tells an honest retry from another request under the same key.
//!
//! Fingerprints are stored, so any change here needs a new format version.

mod fields;
mod json;
mod multipart;
mod order;
mod part_headers;
#[cfg(test)]
mod tests;

use std::{borrow::Cow, ops::Range};

use actix_web::{
    dev::RequestHead,
    http::header::{CONTENT_ENCODING, CONTENT_TYPE, HeaderName},
    mime::{BOUNDARY, Mime},
};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use self::multipart::Form;
use crate::{digest, version::Version};

/// Where a gzip stream says when it was made.
const GZIP_TIME: Range<usize> = 4..8;
/// How much longer a form can be when it is built again: its ends, and each boundary.
const FORM_ROOM: u64 = 128 << 10;
const PART_ROOM: u64 = 128;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Fingerprint {
    /// The first half of a keyed SHA-256.
    pub(crate) digest: [u8; 16],
    /// A streamed body that is longer than this cannot match.
    pub(crate) longest_match: u64,
}

impl Fingerprint {
    #[inline]
    fn new(hasher: Sha256, longest_match: u64) -> Self {
        let digest = digest::finish(hasher);
        Self { digest: std::array::from_fn(|index| digest[index]), longest_match }
    }

    fn of_form(form: Option<(Sha256, u64)>, size: u64) -> Option<Self> {
        let (hasher, parts) = form?;
        Some(Self::new(hasher, size + FORM_ROOM + parts * PART_ROOM))
    }
}

/// How the body was read. It is hashed too, so that no rule's output can pass for another's.
#[derive(Clone, Copy)]
#[repr(u8)]
enum Rule {
    Bytes = b'B',
    Json = b'J',
    Form = b'M',
    Urlencoded = b'U',
    Gzip = b'Z',
    Custom = b'C',
    NoBody = b'W',
}

/// A request without its body.
pub(crate) struct Head<'a> {
    version: Version,
    secret: &'a [u8],
    head: &'a RequestHead,
    /// The headers that select the operation.
    selectors: &'a [HeaderName],
    content_type: &'a [u8],
    media_type: Cow<'a, [u8]>,
}

impl<'a> Head<'a> {
    #[inline]
    pub(crate) fn new(
        version: Version,
        secret: &'a [u8],
        head: &'a RequestHead,
        selectors: &'a [HeaderName],
    ) -> Self {
        let content_type = head.headers.get(CONTENT_TYPE).map_or(&[][..], |value| value.as_bytes());
        let name = content_type.split(|&byte| byte == b';').next().unwrap_or_default().trim_ascii();
        let media_type = match name.iter().any(u8::is_ascii_uppercase) {
            true => name.to_ascii_lowercase().into(),
            false => name.into(),
        };
        Self { version, secret, head, selectors, content_type, media_type }
    }

    pub(crate) fn with_whole(&self, body: &[u8]) -> Fingerprint {
        if self.is_gzip(body) {
            return self.with(Rule::Gzip, &[&body[..GZIP_TIME.start], &body[GZIP_TIME.end..]]);
        }
        let media_type = &*self.media_type;
        if media_type == b"application/json" || media_type.ends_with(b"+json") {
            if let Some(canonical) = json::canonical(body) {
                return self.with(Rule::Json, &[&canonical]);
            }
        } else if media_type == b"application/x-www-form-urlencoded" && self.version != Version::One
        {
            return self.with(Rule::Urlencoded, &[&fields::canonical(body)]);
        } else if let Some(mut form) = self.form() {
            form.update(body);
            if let Some(fingerprint) = Fingerprint::of_form(form.finish(), body.len() as u64) {
                return fingerprint;
            }
        }
        self.with(Rule::Bytes, &[body])
    }

    /// For a body that the app has reduced to `essence`.
    pub(crate) fn with_custom(&self, essence: &[u8]) -> Fingerprint {
        self.with(Rule::Custom, &[essence])
    }

    /// For a request whose body, and its type, do not count or are not known yet.
    pub(crate) fn without_body(self) -> Fingerprint {
        Self { media_type: Cow::default(), ..self }.with(Rule::NoBody, &[])
    }

    /// For a body that begins with `start`. The result is given all of it, `start` included.
    pub(crate) fn with_stream(&self, start: &[u8]) -> Streaming {
        match self.is_gzip(start) {
            true => {
                Streaming { bytes: self.start(Rule::Gzip), form: None, skip: GZIP_TIME, size: 0 }
            }
            false => {
                Streaming { bytes: self.start(Rule::Bytes), form: self.form(), skip: 0..0, size: 0 }
            }
        }
    }

    fn with(&self, rule: Rule, pieces: &[&[u8]]) -> Fingerprint {
        let mut hasher = self.start(rule);
        pieces.iter().for_each(|piece| hasher.update(piece));
        // What was read ahead whole equals no stream, unless it is a form.
        Fingerprint::new(hasher, 0)
    }

    #[inline]
    fn start(&self, rule: Rule) -> Sha256 {
        let (method, uri) = (self.head.method.as_str().as_bytes(), &self.head.uri);
        let query = match uri.query().unwrap_or_default().as_bytes() {
            query if query.is_empty() || self.version == Version::One => Cow::from(query),
            query => fields::canonical(query).into(),
        };
        let fields = [self.secret, method, uri.path().as_bytes(), &query, &self.media_type];
        let mut hasher = digest::of_fields(rule as u8, &fields);
        if !self.selectors.is_empty() && self.version != Version::One {
            let selected = digest::of_headers(b'H', &self.head.headers, self.selectors);
            hasher.update(selected.unwrap_or_default());
        }
        hasher
    }

    fn is_gzip(&self, body: &[u8]) -> bool {
        let is_named = |coding: &[u8]| {
            coding.eq_ignore_ascii_case(b"gzip") || coding.eq_ignore_ascii_case(b"x-gzip")
        };
        body.starts_with(&[0x1f, 0x8b])
            && body.len() >= GZIP_TIME.end
            && self.version != Version::One
            && self
                .head
                .headers
                .get(CONTENT_ENCODING)
                .is_some_and(|value| is_named(value.as_bytes()))
    }

    fn form(&self) -> Option<Form> {
        if *self.media_type != *b"multipart/form-data" {
            return None;
        }
        let media_type: Mime = str::from_utf8(self.content_type).ok()?.parse().ok()?;
        Some(Form::new(media_type.get_param(BOUNDARY)?.as_str(), self.start(Rule::Form)))
    }
}

/// Fingerprints a body as it passes, in constant memory.
pub(crate) struct Streaming {
    /// Kept for a form too, which may turn out not to parse.
    bytes: Sha256,
    form: Option<Form>,
    /// The bytes that do not count. They lie in the first chunk, which was read ahead.
    skip: Range<usize>,
    size: u64,
}

impl Streaming {
    pub(crate) fn update(&mut self, chunk: &[u8]) {
        let skip = std::mem::take(&mut self.skip);
        self.bytes.update(chunk.get(..skip.start).unwrap_or(chunk));
        self.bytes.update(chunk.get(skip.end..).unwrap_or_default());
        self.size += chunk.len() as u64;
        if let Some(form) = &mut self.form {
            form.update(chunk);
        }
    }

    /// Known before the body's end once a form is closed, since its epilogue does not count.
    pub(crate) fn early(&self) -> Option<Fingerprint> {
        Fingerprint::of_form(self.form.as_ref()?.closed(), self.size)
    }

    pub(crate) fn finish(self) -> Fingerprint {
        let form = Fingerprint::of_form(self.form.and_then(Form::finish), self.size);
        form.unwrap_or_else(|| Fingerprint::new(self.bytes, self.size))
    }
}
