//! Holds bodies in memory, up to a cap, and leaves larger ones as they were.

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use reqwest::{Body, Request, Response, ResponseBuilderExt};
use reqwest_middleware::{Error, Result};

/// Makes a streamed request repeatable, if it is small enough.
pub(super) async fn buffer_request(request: &mut Request, cap: usize) -> Result<()> {
    if let Some(body) = request.body_mut().take_if(|body| body.as_bytes().is_none()) {
        *request.body_mut() = Some(buffer(body, cap).await?.0);
    }
    Ok(())
}

/// Reads an error's body, which the rule may need, and any body whose declared size fits. Others
/// may be endless streams.
pub(super) async fn buffer_response(
    response: Response,
    cap: usize,
) -> Result<(Response, Option<Bytes>)> {
    let is_wanted = match response.content_length() {
        Some(size) => size <= cap as u64,
        None => response.status().as_u16() >= 400,
    };
    if !is_wanted || response.status().is_informational() {
        return Ok((response, None));
    }
    // The conversion loses the URL, and only a builder can put it back.
    let with_url = http::Response::builder().url(response.url().clone());
    let (with_url, ()) = with_url.body(()).map_err(Error::middleware)?.into_parts();
    let (mut head, body) = http::Response::from(response).into_parts();
    head.extensions.extend(with_url.extensions);
    let (body, bytes) = buffer(body, cap).await?;
    Ok((http::Response::from_parts(head, body).into(), bytes))
}

/// Returns a body with the same content, and its bytes if they fit.
async fn buffer(body: Body, cap: usize) -> reqwest::Result<(Body, Option<Bytes>)> {
    let (mut rest, mut chunks, mut size) = (body.into_data_stream(), Vec::new(), 0);
    while let Some(chunk) = rest.next().await.transpose()? {
        size += chunk.len();
        chunks.push(chunk);
        if size > cap {
            return Ok((Body::wrap_stream(stream::iter(chunks).map(Ok).chain(rest)), None));
        }
    }
    let bytes = match &chunks[..] {
        [only] => only.clone(),
        _ => Bytes::from(chunks.concat()),
    };
    Ok((bytes.clone().into(), Some(bytes)))
}
