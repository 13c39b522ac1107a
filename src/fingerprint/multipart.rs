//! A form's parts, without their boundary.

use std::{
    cell::Cell,
    convert::Infallible,
    rc::Rc,
    sync::mpsc::{self, TryRecvError},
    task::Poll,
};

use actix_web::{
    http::header::{ContentDisposition, DispositionParam, HeaderValue},
    web::{Bytes, BytesMut},
};
use futures_util::{
    FutureExt,
    future::{LocalBoxFuture, MaybeDone, maybe_done},
    stream,
};
use multer::{Field, Multipart};
use sha2::{Digest, Sha256};

use crate::digest;

/// The parser gets the body in windows of this size, whatever the chunking. It rescans and buffers
/// a preamble or a part's headers without limit, so it must make progress in each.
const WINDOW: usize = 64 << 10;

/// Drives multer, which pulls, with chunks that are pushed.
pub(super) struct Form {
    parser: MaybeDone<LocalBoxFuture<'static, Option<Sha256>>>,
    input: mpsc::Sender<Bytes>,
    window: BytesMut,
    /// The parts and chunks that the parser has read.
    progress: Rc<Cell<u64>>,
    /// How much more a body may have and still be just the closing boundary.
    room_if_empty: Option<usize>,
}

impl Form {
    pub(super) fn new(boundary: String, hasher: Sha256) -> Self {
        let (input, windows) = mpsc::channel();
        let windows = stream::poll_fn(move |_| match windows.try_recv() {
            Ok(window) => Poll::Ready(Some(Ok::<Bytes, Infallible>(window))),
            Err(TryRecvError::Empty) => Poll::Pending,
            Err(TryRecvError::Disconnected) => Poll::Ready(None),
        });
        let (progress, room_if_empty) =
            (Rc::default(), Some("\r\n----\r\n".len() + boundary.len()));
        let parser = parse(Multipart::new(windows, boundary), hasher, Rc::clone(&progress));
        let (parser, window) = (maybe_done(parser.boxed_local()), BytesMut::new());
        Self { parser, input, window, progress, room_if_empty }
    }

    pub(super) fn update(&mut self, mut chunk: &[u8]) {
        self.room_if_empty = self.room_if_empty.and_then(|room| room.checked_sub(chunk.len()));
        while !chunk.is_empty() && matches!(self.parser, MaybeDone::Future(_)) {
            let piece;
            (piece, chunk) = chunk.split_at(chunk.len().min(WINDOW - self.window.len()));
            self.window.extend_from_slice(piece);
            if self.window.len() == WINDOW {
                let before = self.progress.get();
                let _ = self.input.send(self.window.split().freeze());
                if (&mut self.parser).now_or_never().is_none() && self.progress.get() == before {
                    self.parser = MaybeDone::Done(None);
                }
            }
        }
    }

    /// With a bound on the number of parts. `None` if the body is not a well-formed form.
    pub(super) fn finish(self) -> Option<(Sha256, u64)> {
        let _ = self.input.send(self.window.freeze());
        drop(self.input);
        let hasher = match self.parser {
            MaybeDone::Future(parser) => parser.now_or_never()?,
            MaybeDone::Done(hasher) => hasher,
            MaybeDone::Gone => None,
        };
        // multer can see a closing boundary in a preamble, where the app's parser reads on.
        hasher
            .zip(Some(self.progress.get()))
            .filter(|(_, read)| *read > 0 || self.room_if_empty.is_some())
    }
}

async fn parse(
    mut form: Multipart<'static>,
    mut hasher: Sha256,
    progress: Rc<Cell<u64>>,
) -> Option<Sha256> {
    while let Some(mut part) = form.next_field().await.ok()? {
        let mut part_hasher = hash_headers(&part)?;
        progress.update(|count| count + 1);
        while let Some(chunk) = part.chunk().await.ok()? {
            part_hasher.update(chunk);
            progress.update(|count| count + 1);
        }
        hasher.update(digest::finish(part_hasher));
    }
    Some(hasher)
}

/// `None` for a part without a disposition: multer drops the first lines of one without headers.
fn hash_headers(part: &Field<'_>) -> Option<Sha256> {
    part.headers().get("content-disposition")?;
    let mut fields = Vec::new();
    for (name, value) in part.headers() {
        if name != "content-disposition" {
            fields.push((name.as_str(), value.as_bytes().to_vec()));
            continue;
        }
        // multer's own reading leaves out `filename*`.
        let value = HeaderValue::from_bytes(value.as_bytes()).ok()?;
        for parameter in ContentDisposition::from_raw(&value).ok()?.parameters {
            fields.push(match parameter {
                DispositionParam::Name(text) => (";name", text.into_bytes()),
                DispositionParam::Filename(text) => (";filename", text.into_bytes()),
                DispositionParam::FilenameExt(text) => (";filename*", text.value),
                DispositionParam::Unknown(name, text) => (";", format!("{name}={text}").into()),
                DispositionParam::UnknownExt(name, text) => {
                    (";*", [name.as_bytes(), b"=", &text.value].concat())
                }
            });
        }
    }
    fields.sort_by_key(|(name, _)| *name);

    let mut hasher = Sha256::new_with_prefix((fields.len() as u32).to_be_bytes());
    for (name, value) in fields {
        digest::add_field(&mut hasher, name.as_bytes());
        digest::add_field(&mut hasher, &value);
    }
    Some(hasher)
}
