//! A client of the shop.

use std::{collections::BTreeMap, net::SocketAddr, pin::Pin, time::Duration};

use bytes::Bytes;
use reqwest::{Body, Client, Method, header::HeaderMap};
use serde_json::Value;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    task::JoinHandle,
};

use super::until;

#[derive(Clone)]
pub(crate) struct Api {
    pub(crate) address: SocketAddr,
    pub(crate) client: Client,
}

impl Api {
    pub(crate) fn new(address: SocketAddr) -> Self {
        let client = Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
        // actix closes an idle connection after 5 s, and a request at that moment would fail.
        Self { address, client: client.pool_idle_timeout(Duration::from_secs(2)).build().unwrap() }
    }

    pub(crate) fn over_http2(&self) -> Self {
        let client = Client::builder().no_proxy().http2_prior_knowledge().build().unwrap();
        Self { client, ..*self }
    }

    pub(crate) fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    /// Ann's `POST /orders` with this key and `{}`.
    pub(crate) fn order(&self, key: &str) -> Call {
        self.unkeyed().header("idempotency-key", key)
    }

    pub(crate) fn unkeyed(&self) -> Call {
        let (api, path, headers) = (self.clone(), "/orders".to_owned(), BTreeMap::new());
        Call { api, method: Method::POST, path, headers, body: "{}".into() }
            .user("ann")
            .header("content-type", "application/json")
    }

    async fn get(&self, path: &str) -> Value {
        self.client.get(self.url(path)).send().await.unwrap().json().await.unwrap()
    }

    /// How often the handler has started.
    pub(crate) async fn runs(&self) -> u64 {
        self.get("/runs").await.as_u64().unwrap()
    }

    pub(crate) async fn until_runs(&self, count: u64) {
        until("the handler has started", async || self.runs().await >= count).await;
    }

    /// Sends the request, and returns once its handler is held at the gate.
    pub(crate) async fn hold(&self, call: Call) -> JoinHandle<reqwest::Result<Reply>> {
        let script = format!("hold {}", call.headers.get("x-do").map_or("", String::as_str));
        let runs = self.runs().await;
        let task = tokio::spawn(call.doing(&script).try_send());
        self.until_runs(runs + 1).await;
        task
    }

    pub(crate) async fn open_gate(&self) {
        self.get("/open").await;
    }
}

/// A request. Await it to send it.
#[derive(Clone)]
pub(crate) struct Call {
    api: Api,
    method: Method,
    path: String,
    headers: BTreeMap<String, String>,
    body: Bytes,
}

impl Call {
    pub(crate) fn to(self, path: &str) -> Self {
        Self { path: path.to_owned(), ..self }
    }

    pub(crate) fn method(self, method: &str) -> Self {
        Self { method: method.parse().unwrap(), ..self }
    }

    pub(crate) fn body(self, body: impl Into<Bytes>) -> Self {
        Self { body: body.into(), ..self }
    }

    pub(crate) fn header(mut self, name: &str, value: &str) -> Self {
        self.headers.insert(name.to_owned(), value.to_owned());
        self
    }

    pub(crate) fn without(mut self, name: &str) -> Self {
        self.headers.remove(name);
        self
    }

    pub(crate) fn user(self, token: &str) -> Self {
        self.header("authorization", &format!("Bearer {token}"))
    }

    pub(crate) fn doing(self, script: &str) -> Self {
        self.header("x-do", script)
    }

    pub(crate) fn form(self, boundary: &str, file: &[u8]) -> Self {
        let parts = [("name=\"note\"", &b"gift"[..]), ("name=\"file\"; filename=\"a.bin\"", file)];
        self.header("content-type", &format!("multipart/form-data; boundary={boundary}"))
            .body(form(boundary, &parts))
    }

    pub(crate) fn urlencoded(self, body: &str) -> Self {
        self.header("content-type", "application/x-www-form-urlencoded").body(body.to_owned())
    }

    /// Stored, not compressed, so that the size stays.
    pub(crate) fn gzipped(self, time: u32) -> Self {
        let mut gzip =
            flate2::GzBuilder::new().mtime(time).write(Vec::new(), flate2::Compression::none());
        std::io::Write::write_all(&mut gzip, &self.body).unwrap();
        self.header("content-encoding", "gzip").body(gzip.finish().unwrap())
    }

    pub(crate) fn request(&self) -> reqwest::RequestBuilder {
        let request = self.api.client.request(self.method.clone(), self.api.url(&self.path));
        let request =
            self.headers.iter().fold(request, |r, (name, value)| r.header(name, value.as_bytes()));
        request.body(self.body.clone())
    }

    pub(crate) async fn try_send(self) -> reqwest::Result<Reply> {
        Reply::of(self.request()).await
    }

    /// Sends the body in chunks of this size.
    pub(crate) async fn chunked(self, size: usize) -> Reply {
        let chunks: Vec<_> =
            self.body.chunks(size).map(|c| std::io::Result::Ok(c.to_vec())).collect();
        Reply::of(self.request().body(Body::wrap_stream(futures_util::stream::iter(chunks))))
            .await
            .unwrap()
    }

    /// Writes the head and this much of the body to a socket of its own.
    pub(crate) async fn write(&self, length: usize) -> std::io::Result<TcpStream> {
        let mut head = format!("{} {} HTTP/1.1\r\nhost: shop\r\n", self.method, self.path);
        head.extend(self.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")));
        if !self.headers.contains_key("transfer-encoding") {
            head += &format!("content-length: {}\r\n", self.body.len());
        }
        head += "\r\n";
        let mut socket = TcpStream::connect(self.api.address).await?;
        socket
            .write_all(&[head.as_bytes(), &self.body[..length.min(self.body.len())]].concat())
            .await?;
        Ok(socket)
    }

    /// As `write`, and only then reads the response's version and status.
    pub(crate) async fn status_line(&self, length: usize) -> String {
        let mut line = [0; 12];
        self.write(length).await.unwrap().read_exact(&mut line).await.unwrap();
        String::from_utf8_lossy(&line).into_owned()
    }

    /// As `status_line`, from a client that sends zeros until the server stops it, or 64 MiB of them.
    pub(crate) async fn without_end(self) -> String {
        let socket = self.body("").header("transfer-encoding", "chunked").write(0).await.unwrap();
        let (mut reader, mut writer) = socket.into_split();
        let chunk = [b"10000\r\n", &[0; 0x10000][..], b"\r\n"].concat();
        let upload = async {
            for _ in 0..1024 {
                if writer.write_all(&chunk).await.is_err() {
                    break;
                }
            }
        };
        let mut line = [0; 12];
        tokio::join!(upload, reader.read_exact(&mut line)).1.unwrap();
        String::from_utf8_lossy(&line).into_owned()
    }

    /// Retries for as long as the answer is "come back".
    pub(crate) async fn settled(self) -> Reply {
        let mut reply = None;
        until("the answer is final", async || {
            !matches!(reply.insert(self.clone().await).status, 409 | 503)
        })
        .await;
        reply.unwrap()
    }
}

impl IntoFuture for Call {
    type Output = Reply;
    type IntoFuture = Pin<Box<dyn Future<Output = Reply> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async { self.try_send().await.unwrap() })
    }
}

/// Closes with a TCP reset.
pub(crate) fn reset(socket: TcpStream) {
    socket.set_zero_linger().unwrap();
}

pub(crate) fn form(boundary: &str, parts: &[(impl AsRef<str>, impl AsRef<[u8]>)]) -> Vec<u8> {
    let mut body = Vec::new();
    for (head, data) in parts {
        let head =
            format!("--{boundary}\r\nContent-Disposition: form-data; {}\r\n\r\n", head.as_ref());
        body.extend([head.as_bytes(), data.as_ref(), b"\r\n"].concat());
    }
    [body, format!("--{boundary}--\r\n").into()].concat()
}

#[derive(Clone)]
pub(crate) struct Reply {
    pub(crate) status: u16,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Bytes,
}

impl Reply {
    pub(crate) async fn of(request: reqwest::RequestBuilder) -> reqwest::Result<Self> {
        let response = request.send().await?;
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        Ok(Self { status, headers, body: response.bytes().await? })
    }

    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    pub(crate) fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    pub(crate) fn is_replay(&self) -> bool {
        self.header("idempotency-replayed") == Some("true")
    }

    fn summary(&self) -> String {
        let body = String::from_utf8_lossy(&self.body[..self.body.len().min(300)]);
        format!("{} (replay: {}) {body}", self.status, self.is_replay())
    }

    /// Asserts that the handler ran for this request, as a first attempt.
    #[track_caller]
    pub(crate) fn ran(self, status: u16) -> Self {
        let is_fresh = !self.is_replay() && self.json()["recovery"] != true;
        assert!(self.status == status && is_fresh, "expected a fresh {status}: {}", self.summary());
        self
    }

    #[track_caller]
    pub(crate) fn recovered(self, status: u16) -> Self {
        let is_recovery = !self.is_replay() && self.json()["recovery"] == true;
        assert!(self.status == status && is_recovery, "expected a recovery: {}", self.summary());
        self
    }

    #[track_caller]
    pub(crate) fn replays(self, first: &Self) -> Self {
        let is_same = self.status == first.status && self.body == first.body;
        assert!(
            self.is_replay() && is_same,
            "{} does not replay {}",
            self.summary(),
            first.summary()
        );
        assert_eq!(self.header("idempotent-replayed"), Some("true"));
        assert_eq!(self.header("location"), first.header("location"));
        assert_eq!(self.header("set-cookie"), None);
        self
    }

    #[track_caller]
    pub(crate) fn refused(self, status: u16, code: &str) -> Self {
        let is_it = self.status == status && self.json()["code"] == code;
        assert!(is_it, "expected {status} {code}: {}", self.summary());
        assert_eq!(self.header("content-type"), Some("application/problem+json"));
        assert_eq!(self.header("retry-after").is_some(), matches!(status, 409 | 503));
        self
    }
}
