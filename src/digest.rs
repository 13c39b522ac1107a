//! SHA-256 over fields that cannot run into each other.

use sha2::{Digest, Sha256};

/// Starts a digest. Each purpose has its own `domain` byte, so no digest can stand for another.
#[inline]
pub(crate) fn of_fields(domain: u8, fields: &[&[u8]]) -> Sha256 {
    let mut hasher = Sha256::new_with_prefix([domain]);
    for field in fields {
        add_field(&mut hasher, field);
    }
    hasher
}

#[inline]
pub(crate) fn add_field(hasher: &mut Sha256, field: &[u8]) {
    hasher.update((field.len() as u32).to_be_bytes());
    hasher.update(field);
}

#[inline]
pub(crate) fn finish(hasher: Sha256) -> [u8; 32] {
    hasher.finalize().into()
}
