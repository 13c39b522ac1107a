//! What a claim leaves in the store while its handler runs: `version (1)`, then the fingerprint if
//! that is known. The fingerprint is keyed, so it tells nothing of the request.

use super::VERSION;
use crate::{fingerprint::Fingerprint, store::Error};

const LENGTH: usize = 1 + size_of::<Fingerprint>();

pub(crate) struct Trace(Option<[u8; LENGTH]>);

impl Trace {
    pub(crate) fn new(fingerprint: Option<Fingerprint>) -> Self {
        Self(fingerprint.map(|fingerprint| {
            let mut trace = [VERSION; LENGTH];
            trace[1..].copy_from_slice(&fingerprint);
            trace
        }))
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        self.0.as_ref().map_or(&[VERSION], |trace| trace)
    }

    /// Whether this request may be the one that left `earlier`.
    pub(crate) fn follows(&self, earlier: &[u8]) -> Result<bool, Error> {
        match earlier {
            [VERSION] => Ok(true),
            [VERSION, ..] if earlier.len() == LENGTH => Ok(earlier == self.as_bytes()),
            _ => Err(Error::Damaged),
        }
    }
}
