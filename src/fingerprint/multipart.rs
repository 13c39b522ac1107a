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
    web::Bytes,
};
use futures_util::{
    FutureExt,
    future::{LocalBoxFuture, MaybeDone, maybe_done},
    stream,
};
use multer::{Field, Multipart};
use sha2::{Digest, Sha256};

use crate::digest;

/// The parser buffers a preamble or a part's headers without limit, so it must make progress in
/// every window of this size. Windows are counted from the body's start, whatever the chunking.
const WINDOW: usize = 64 << 10;

/// Drives multer, which pulls, with chunks that are pushed.
pub(super) struct Form {
    parser: MaybeDone<LocalBoxFuture<'static, Option<Sha256>>>,
    input: mpsc::Sender<Bytes>,
    has_progressed: Rc<Cell<bool>>,
    window_left: usize,
}

impl Form {
    pub(super) fn new(boundary: String, hasher: Sha256) -> Self {
        let (input, chunks) = mpsc::channel();
        let chunks = stream::poll_fn(move |_| match chunks.try_recv() {
            Ok(chunk) => Poll::Ready(Some(Ok::<Bytes, Infallible>(chunk))),
            Err(TryRecvError::Empty) => Poll::Pending,
            Err(TryRecvError::Disconnected) => Poll::Ready(None),
        });
        let has_progressed = Rc::default();
        let parser = parse(Multipart::new(chunks, boundary), hasher, Rc::clone(&has_progressed));
        Self {
            parser: maybe_done(parser.boxed_local()),
            input,
            has_progressed,
            window_left: WINDOW,
        }
    }

    pub(super) fn update(&mut self, mut chunk: Bytes) {
        while !chunk.is_empty() && matches!(self.parser, MaybeDone::Future(_)) {
            let piece = chunk.split_to(chunk.len().min(self.window_left));
            self.window_left -= piece.len();
            let _ = self.input.send(piece);
            let is_done = (&mut self.parser).now_or_never().is_some();
            if self.window_left == 0 {
                self.window_left = WINDOW;
                if !is_done && !self.has_progressed.take() {
                    self.parser = MaybeDone::Done(None);
                }
            }
        }
    }

    /// `None` if the body is not a well-formed form.
    pub(super) fn finish(self) -> Option<Sha256> {
        drop(self.input);
        match self.parser {
            MaybeDone::Future(parser) => parser.now_or_never()?,
            MaybeDone::Done(hasher) => hasher,
            MaybeDone::Gone => None,
        }
    }
}

async fn parse(
    mut form: Multipart<'static>,
    mut hasher: Sha256,
    has_progressed: Rc<Cell<bool>>,
) -> Option<Sha256> {
    while let Some(mut part) = form.next_field().await.ok()? {
        let mut part_hasher = hash_headers(&part)?;
        has_progressed.set(true);
        while let Some(chunk) = part.chunk().await.ok()? {
            part_hasher.update(chunk);
            has_progressed.set(true);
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
