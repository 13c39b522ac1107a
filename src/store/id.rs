use std::{
    fmt,
    hash::{Hash, Hasher},
    str::FromStr,
};

/// The name of one operation in stores, logs and refusals: a SHA-256 of scope, method, route and
/// key. It prints and parses as 64 hex digits.
///
/// ```
/// use actix_web_idempotency::RecordId;
///
/// let text = "5e".repeat(32);
/// assert_eq!(text.parse::<RecordId>().unwrap().to_string(), text);
/// assert!(format!("0x{text}").parse::<RecordId>().is_err());
/// ```
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct RecordId([u8; 32]);

impl RecordId {
    /// The digest's bytes.
    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }

    /// Part of a digest is as well spread as the whole.
    pub(crate) fn tag(&self) -> u64 {
        u64::from_le_bytes(std::array::from_fn(|index| self.0[index]))
    }

    /// Spreads ids over `shards` locks.
    pub(super) fn shard(&self, shards: usize) -> usize {
        usize::from(self.0[31]) % shards
    }
}

impl From<[u8; 32]> for RecordId {
    fn from(bytes: [u8; 32]) -> Self {
        Self(bytes)
    }
}

impl Hash for RecordId {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.tag());
    }
}

impl fmt::Display for RecordId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(str::from_utf8(&to_hex(&self.0)).map_err(|_| fmt::Error)?)
    }
}

pub(super) fn to_hex(digest: &[u8; 32]) -> [u8; 64] {
    let mut digits = [0; 64];
    // Fails only on a buffer of the wrong size.
    let _ = hex::encode_to_slice(digest, &mut digits);
    digits
}

impl fmt::Debug for RecordId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RecordId({self})")
    }
}

/// The text is not a [`RecordId`].
#[derive(Debug, thiserror::Error)]
#[error("a record id is 64 hex digits")]
#[non_exhaustive]
pub struct InvalidRecordId;

impl FromStr for RecordId {
    type Err = InvalidRecordId;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // The decoder would pass over a `0x`.
        hex::decode_to_array(text)
            .ok()
            .filter(|_| text.len() == 64)
            .map(Self)
            .ok_or(InvalidRecordId)
    }
}
