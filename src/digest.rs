//! SHA-256 over fields that cannot run into each other.

use actix_web::http::header::{HeaderMap, HeaderName};
use sha2::{Digest, Sha256};

/// Starts a digest. Each purpose has its own `domain` byte, so no digest can stand for another.
#[inline(always)]
pub(crate) fn of_fields(domain: u8, fields: &[&[u8]]) -> Sha256 {
    let mut hasher = Sha256::new_with_prefix([domain]);
    for field in fields {
        add_field(&mut hasher, field);
    }
    hasher
}

#[inline(always)]
pub(crate) fn add_field(hasher: &mut Sha256, field: &[u8]) {
    hasher.update((field.len() as u32).to_be_bytes());
    hasher.update(field);
}

#[inline]
pub(crate) fn finish(hasher: Sha256) -> [u8; 32] {
    hasher.finalize().into()
}

/// `None` if there is none of these headers.
pub(crate) fn of_headers<'a>(
    domain: u8,
    headers: &HeaderMap,
    names: impl IntoIterator<Item = &'a HeaderName>,
) -> Option<[u8; 32]> {
    let mut hasher = None;
    for name in names {
        for value in headers.get_all(name) {
            let hasher = hasher.get_or_insert_with(|| of_fields(domain, &[]));
            add_field(hasher, name.as_ref());
            add_field(hasher, value.as_bytes());
        }
    }
    hasher.map(finish)
}

/// Shaped as version 4, the one that every provider's validator accepts.
pub(crate) fn derived_key(fields: [&str; 5]) -> String {
    let digest = finish(of_fields(b'D', &fields.map(str::as_bytes)));
    as_uuid(std::array::from_fn(|index| digest[index]))
}

pub(crate) fn as_uuid(bytes: [u8; 16]) -> String {
    uuid::Builder::from_random_bytes(bytes).into_uuid().to_string()
}
