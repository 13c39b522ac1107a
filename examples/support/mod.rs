//! What the example servers share: logging, their address, and bearer authentication.

#![allow(dead_code)]

use std::{env, io, net::TcpListener};

use actix_web::{
    Error, HttpMessage,
    body::MessageBody,
    dev::{ServiceRequest, ServiceResponse},
    error::ErrorUnauthorized,
    middleware::Next,
};

#[derive(Clone)]
pub(crate) struct User {
    pub(crate) name: &'static str,
}

pub(crate) async fn authenticate(
    request: ServiceRequest,
    next: Next<impl MessageBody>,
) -> Result<ServiceResponse<impl MessageBody>, Error> {
    let name = match request.headers().get("authorization").map(|value| value.as_bytes()) {
        Some(b"Bearer ann-token") => "ann",
        Some(b"Bearer bob-token") => "bob",
        _ => return Err(ErrorUnauthorized("use the token ann-token or bob-token\n")),
    };
    request.extensions_mut().insert(User { name });
    next.call(request).await
}

/// Starts the log, and listens on loopback at `$PORT`, or 8080.
pub(crate) fn listen() -> io::Result<TcpListener> {
    env_logger::init_from_env(env_logger::Env::new().default_filter_or("info,actix_server=warn"));
    let port = env::var("PORT").unwrap_or_else(|_| "8080".to_owned());
    let listener = TcpListener::bind(format!("127.0.0.1:{port}"))
        .map_err(|error| io::Error::other(format!("cannot listen on PORT={port}: {error}")))?;
    println!("Listening on http://{}", listener.local_addr()?);
    Ok(listener)
}
