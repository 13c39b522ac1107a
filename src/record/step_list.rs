//! The steps that an operation has begun. Sealed, they take the place of its trace.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{credentials::Credentials, plaintext::Evidence};
use crate::{fingerprint::Fingerprint, version::Version};

/// In postcard. The order of fields is the format.
#[derive(Serialize, Deserialize)]
pub(crate) struct StepList {
    pub(crate) fingerprint: Fingerprint,
    pub(crate) credentials: Credentials,
    /// An interrupted attempt stored no step, so it may have done any of them.
    pub(crate) has_unknown_past: bool,
    pub(crate) steps: Vec<StoredStep>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct StoredStep {
    pub(crate) name: String,
    /// In CBOR, once it has finished.
    pub(crate) value: Option<Bytes>,
}

impl StepList {
    pub(crate) fn evidence(&self) -> Evidence {
        Evidence {
            version: Version::Two,
            fingerprint: Some(self.fingerprint),
            credentials: self.credentials,
        }
    }

    pub(crate) fn finished(self) -> Vec<String> {
        self.steps.into_iter().filter_map(|step| step.value.map(|_| step.name)).collect()
    }
}
