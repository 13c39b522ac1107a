//! The stored format's versions.

use crate::store::Error;

/// The first byte of every record and trace. It also picks the rules that a retry is judged by.
#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub(crate) enum Version {
    One = 1,
    Two = 2,
}

impl Version {
    pub(crate) const CURRENT: Self = Self::Two;

    pub(crate) fn of(stored: &[u8]) -> Result<Self, Error> {
        match stored.first() {
            Some(1) => Ok(Self::One),
            Some(2) => Ok(Self::Two),
            _ => Err(Error::Damaged),
        }
    }
}
