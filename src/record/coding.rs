//! Undoes a recorded response's content coding for a retry that does not accept it.

use std::io::Read;

use actix_web::{
    HttpRequest, HttpResponse,
    body::MessageBody,
    http::header::{
        ACCEPT_ENCODING, AcceptEncoding, CONTENT_ENCODING, CONTENT_LENGTH, Encoding, Header,
    },
    web::{self, Bytes},
};

const MAX_DECODED_SIZE: u64 = 64 << 20;

/// `None` if the coding is neither accepted nor possible to undo.
pub(crate) async fn make_acceptable(
    request: &HttpRequest,
    response: HttpResponse,
    was_negotiated: bool,
) -> Option<HttpResponse> {
    // Two requests that name no codings are the same in this, too.
    if !was_negotiated && !request.headers().contains_key(ACCEPT_ENCODING) {
        return Some(response);
    }
    let mut codings = Vec::new();
    for value in response.headers().get_all(CONTENT_ENCODING) {
        let names = value.to_str().ok()?.split(',').map(str::trim);
        let applied = names.filter(|name| !name.eq_ignore_ascii_case("identity"));
        codings.extend(applied.map(str::to_ascii_lowercase));
    }
    let accepted = AcceptEncoding::parse(request).unwrap_or(AcceptEncoding(Vec::new()));
    let is_accepted = |coding: &String| {
        let coding = coding.parse::<Encoding>();
        coding.is_ok_and(|coding| accepted.negotiate([&coding].into_iter()).is_some())
    };
    if codings.iter().all(is_accepted) {
        return Some(response);
    }

    let (mut response, body) = response.into_parts();
    let body = body.try_into_bytes().ok()?;
    let decode_all = move || codings.iter().rev().try_fold(body, |body, name| decode(name, &body));
    let body = web::block(decode_all).await.ok()??;
    response.headers_mut().remove(CONTENT_ENCODING);
    response.headers_mut().remove(CONTENT_LENGTH);
    Some(response.set_body(body.boxed()))
}

fn decode(coding: &str, mut body: &[u8]) -> Option<Bytes> {
    let mut decoded = Vec::new();
    // zstd's decoder stops after each frame.
    while !body.is_empty() {
        let decoder: Box<dyn Read> = match coding {
            "gzip" | "x-gzip" => Box::new(flate2::read::MultiGzDecoder::new(&mut body)),
            "deflate" => Box::new(flate2::read::ZlibDecoder::new(&mut body)),
            "br" => Box::new(brotli_decompressor::Decompressor::new(&mut body, 8 << 10)),
            "zstd" => Box::new(ruzstd::decoding::StreamingDecoder::new(&mut body).ok()?),
            _ => return None,
        };
        let room = MAX_DECODED_SIZE - decoded.len() as u64;
        if decoder.take(room + 1).read_to_end(&mut decoded).ok()? as u64 > room {
            return None;
        }
    }
    Some(decoded.into())
}
