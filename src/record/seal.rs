//! Makes stored bytes unreadable without the scope and the client's key.
//!
//! A record is `version (1) | nonce (12) | ciphertext | tag (16)`, in AES-128-GCM with the version
//! and the record id as associated data.

use aes_gcm::{AeadInOut, Aes128Gcm, KeyInit};
use bytes::{Buf, Bytes};
use futures_util::FutureExt;
use postcard::ser_flavors::Size;
use serde::Serialize;
use tokio::task::spawn_blocking;

use crate::{
    digest,
    store::{Error, RecordId},
    version::Version,
};

const KEY: usize = 16;
const NONCE: usize = 12;
const TAG: usize = 16;

/// A larger record would keep a worker from its other requests.
const LARGEST_ON_WORKER: usize = 1 << 20;

/// A plaintext, with room around it for its seal.
pub(crate) struct Unsealed(postcard::Result<Vec<u8>>);

impl Unsealed {
    pub(crate) fn of(value: &impl Serialize) -> Self {
        Self(postcard::serialize_with_flavor(value, Size::default()).and_then(|size| {
            let mut bytes = Vec::with_capacity(1 + NONCE + size + TAG);
            bytes.extend([Version::CURRENT as u8; 1 + NONCE]);
            let mut bytes = postcard::to_io(value, bytes)?;
            bytes.extend([0; TAG]);
            Ok(bytes)
        }))
    }
}

#[derive(Clone)]
pub(crate) struct Seal {
    pub(crate) id: RecordId,
    /// The cipher's key, then the fingerprint's. `None` for bytes that never leave the process.
    secret: Option<[u8; 32]>,
}

impl Seal {
    pub(crate) fn new(id: RecordId, scope: &str, key: &[u8]) -> Self {
        let secret = digest::finish(digest::of_fields(b'S', &[scope.as_bytes(), key]));
        Self { id, secret: Some(secret) }
    }

    /// Keeps the layout, and leaves the nonce and the tag empty.
    pub(crate) fn none(id: RecordId) -> Self {
        Self { id, secret: None }
    }

    pub(crate) async fn close_aside(&self, plain: Unsealed) -> Result<Bytes, Error> {
        match plain.0.as_ref().map_or(0, Vec::len) {
            ..=LARGEST_ON_WORKER => self.close(plain),
            _ => Box::pin(self.on_another_thread(|seal| seal.close(plain))).await,
        }
    }

    pub(crate) async fn open_aside(&self, sealed: Bytes) -> Result<(Version, Bytes), Error> {
        match sealed.len() {
            ..=LARGEST_ON_WORKER => self.open(sealed),
            _ => Box::pin(self.on_another_thread(|seal| seal.open(sealed))).await,
        }
    }

    fn on_another_thread<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Self) -> Result<T, Error> + Send + 'static,
    ) -> impl Future<Output = Result<T, Error>> {
        let seal = self.clone();
        spawn_blocking(move || job(&seal)).map(|joined| joined.map_err(Error::unavailable)?)
    }

    pub(crate) fn close(&self, plain: Unsealed) -> Result<Bytes, Error> {
        let mut sealed = plain.0.map_err(Error::unavailable)?;
        let Some(cipher) = self.cipher() else {
            return Ok(sealed.into());
        };
        let (nonce, text, tag) = split(&mut sealed)?;
        rand::fill(nonce);
        let made = cipher
            .encrypt_inout_detached(
                (&*nonce).into(),
                &self.associated_data(Version::CURRENT),
                text.into(),
            )
            .map_err(|_| Error::unavailable("the record is too large to seal"))?;
        *tag = made.into();
        Ok(sealed.into())
    }

    /// Returns the plaintext.
    fn open(&self, mut sealed: Bytes) -> Result<(Version, Bytes), Error> {
        let (version, length) = (
            Version::of(&sealed)?,
            sealed.len().checked_sub(1 + NONCE + TAG).ok_or(Error::Damaged)?,
        );
        if let Some(cipher) = self.cipher() {
            let (mut bytes, data) = (Vec::from(sealed), self.associated_data(version));
            let (nonce, text, tag) = split(&mut bytes)?;
            cipher
                .decrypt_inout_detached((&*nonce).into(), &data, text.into(), (&*tag).into())
                .map_err(|_| Error::Damaged)?;
            sealed = bytes.into();
        }
        sealed.advance(1 + NONCE);
        sealed.truncate(length);
        Ok((version, sealed))
    }

    pub(crate) fn fingerprint_key(&self) -> &[u8] {
        self.secret.as_ref().map_or(&[], |secret| &secret[KEY..])
    }

    fn cipher(&self) -> Option<Aes128Gcm> {
        Some(Aes128Gcm::new(self.secret.as_ref()?.first_chunk::<KEY>()?.into()))
    }

    fn associated_data(&self, version: Version) -> [u8; 33] {
        let mut data = [version as u8; 33];
        data[1..].copy_from_slice(self.id.as_bytes());
        data
    }
}

type Parts<'a> = (&'a mut [u8; NONCE], &'a mut [u8], &'a mut [u8; TAG]);

fn split(sealed: &mut [u8]) -> Result<Parts<'_>, Error> {
    let [_version, rest @ ..] = sealed else {
        return Err(Error::Damaged);
    };
    let (nonce, rest) = rest.split_first_chunk_mut().ok_or(Error::Damaged)?;
    let (text, tag) = rest.split_last_chunk_mut().ok_or(Error::Damaged)?;
    Ok((nonce, text, tag))
}
