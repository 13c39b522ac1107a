//! Large, slow and coded bodies, and HTTP/2.

use std::{fs, io::Read};

use actix_web::{
    App, HttpResponse,
    middleware::{Compress, from_fn},
    web,
};
use actix_web_idempotency::{Idempotent, store::MemoryStore};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use sha2::{Digest, Sha256};

use crate::support::{
    Backend, Reply, Server, Spelling, pause,
    shop::{self, authenticate, handle},
};

/// An app with these routes, all marked.
fn serve(routes: impl Fn(&mut web::ServiceConfig) + Clone + Send + 'static) -> Server {
    let builder = shop::builder().store(MemoryStore::isolated());
    Server::of(move || {
        let app = App::new().app_data(Idempotent).configure(routes.clone());
        app.wrap(builder.clone()).wrap(from_fn(authenticate))
    })
}

#[actix_web::test]
async fn an_upload_of_200_mib_passes_in_64_mib() {
    let backend = Backend::file().await;
    let server = backend.process(&[("WRAP", "1")]).await;
    let chunk = Bytes::from(vec![b'x'; 1 << 20]);
    let upload = async |key, boundary: &str, head: String| {
        let parts = std::iter::repeat_n(chunk.clone(), 200);
        let parts =
            [head.into()].into_iter().chain(parts).chain([format!("\r\n--{boundary}--").into()]);
        let sha = parts.clone().fold(Sha256::new(), Sha256::chain_update).finalize();
        let call = server
            .order(key)
            .header("content-type", &format!("multipart/form-data; boundary={boundary}"));
        let body = reqwest::Body::wrap_stream(stream::iter(parts.map(std::io::Result::Ok)));
        (Reply::of(call.request().body(body)).await.unwrap(), hex::encode(sha))
    };
    let head = |boundary| format!("--{boundary}\r\nContent-Disposition: form-data; name=a\r\n\r\n");
    let (first, sha) = upload("k", "one", head("one")).await;
    assert_eq!(first.json()["sha"], sha);
    upload("k", "other", head("other")).await.0.replays(&first);
    // Headers that never end, which a parser would buffer.
    upload("malformed", "one", "--one\r\n".to_owned()).await.0.ran(201);

    assert!(server.peak_memory() < 64 << 20, "{}", server.peak_memory());
}

#[actix_web::test]
#[ignore = "takes 30 s"]
async fn a_stalled_upload_is_broken_off_and_leaves_the_key_usable() {
    let backend = Backend::file().await;
    let shop = backend.shop();
    let stall = async |key, sent, status: u16| {
        let call = shop.order(key).body(vec![0; 4 << 20]);
        assert_eq!(call.status_line(sent).await, format!("HTTP/1.1 {status}"));
        call.await.ran(201);
    };
    tokio::join!(stall("early", 100, 408), stall("late", 2 << 20, 400));
}

#[actix_web::test]
async fn the_apps_size_limits_stay_the_only_ones() {
    let shop = serve(|app| {
        let size = async |body: web::Bytes| body.len().to_string();
        app.service(web::resource("/orders").app_data(web::PayloadConfig::new(2 << 20)).to(size));
    });
    for size in [0, 1, 1 << 20, (1 << 20) + 1, 2 << 20] {
        let call = shop.order(&size.to_string()).body(vec![0; size]);
        let first = call.clone().await.ran(200);
        assert_eq!(first.body, size.to_string());
        call.chunked(70_000).await.replays(&first);
    }
    assert_eq!(
        shop.order("k").body(vec![0; 3 << 20]).status_line(1100 << 10).await,
        "HTTP/1.1 413"
    );
}

#[actix_web::test]
async fn a_response_that_echoes_the_upload_is_recorded() {
    let shop = serve(|app| {
        app.route(
            "/orders",
            web::to(async |body: web::Payload| HttpResponse::Ok().streaming(body)),
        );
    });
    let call = shop.order("k").body(vec![1; 2 << 20]);
    let first = call.clone().await.ran(200);
    assert_eq!(first.body.len(), 2 << 20);
    call.await.replays(&first);
}

#[actix_web::test]
async fn a_file_is_replayed_as_it_was() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, vec![1; 200_000]).unwrap();
    let path = file.path().to_owned();
    let shop = serve(move |app| {
        let path = path.clone();
        app.route(
            "/orders",
            web::to(move || std::future::ready(actix_files::NamedFile::open(&path))),
        );
    });
    let first = shop.order("k").await.ran(200);
    fs::write(&file, "changed").unwrap();
    assert_eq!(shop.order("k").await.replays(&first).body.len(), 200_000);
}

#[actix_web::test]
async fn a_retry_never_gets_a_coding_that_it_does_not_accept() {
    let shop = serve(|app| {
        let exotic =
            async || HttpResponse::Ok().insert_header(("content-encoding", "exotic")).body("?");
        app.service(web::resource("/orders").wrap(Compress::default()).to(handle))
            .route("/exotic", web::to(exotic));
    });
    for coding in ["gzip", "deflate", "br", "zstd"] {
        let call = shop.order(coding).doing("size=50000");
        let first = call.clone().header("accept-encoding", coding).await.ran(201);
        assert_eq!(first.header("content-encoding"), Some(coding));
        call.clone().header("accept-encoding", "*").await.replays(&first);
        let refusing = format!("{coding};q=0, *");
        for retry in [
            call.clone(),
            call.clone().header("accept-encoding", "identity"),
            call.header("accept-encoding", &refusing),
        ] {
            let plain = retry.await;
            assert_eq!((plain.header("content-encoding"), plain.body.len()), (None, 50_000));
            assert_eq!(
                first.header("location").unwrap(),
                format!("/orders/{}", plain.json()["id"])
            );
            if coding == "gzip" {
                let mut decoded = Vec::new();
                flate2::read::GzDecoder::new(&first.body[..]).read_to_end(&mut decoded).unwrap();
                assert_eq!(plain.body, decoded);
            }
        }
    }
    assert_eq!(shop.runs().await, 4);

    let call = shop.order("k").to("/exotic");
    let first = call.clone().await.ran(200);
    call.clone().await.replays(&first);
    call.header("accept-encoding", "gzip").await.refused(410, "response_not_kept");
}

#[actix_web::test]
async fn http2_behaves_as_http1_does() {
    for spelling in [Spelling::Data, Spelling::Wrap] {
        let shop = Server::shop(shop::builder().store(MemoryStore::isolated()), spelling);
        let http2 = shop.over_http2();
        for size in [0, 100, 3 << 20] {
            let (key, body) = (size.to_string(), vec![1; size]);
            let first = http2.order(&key).body(body.clone()).doing("as=stream").await.ran(201);
            http2.order(&key).body(body.clone()).chunked(5000).await.replays(&first);
            shop.order(&key).body(body).await.replays(&first);
            http2.order(&key).body(vec![2; size + 1]).await.refused(422, "key_reused");
        }
        http2.order("a b").body(vec![0; 5 << 20]).await.refused(400, "invalid_key");
        assert_eq!(shop.runs().await, 3);

        for sent in [100, 2 << 20] {
            let call = http2.order(&format!("cut-{sent}")).body(vec![0; 3 << 20]);
            let cut =
                stream::once(async { Err((pause(200).await, std::io::Error::other("cut")).1) });
            let body = reqwest::Body::wrap_stream(stream::iter([Ok(vec![0; sent])]).chain(cut));
            assert!(call.request().body(body).send().await.is_err());
            call.await.ran(201);
        }
    }
}

#[actix_web::test]
async fn every_frame_of_a_zstd_response_is_decoded() {
    let shop = serve(|app| {
        let frame = |text: &[u8]| {
            ruzstd::encoding::compress_to_vec(text, ruzstd::encoding::CompressionLevel::Fastest)
        };
        let body = Bytes::from([frame(b"one "), frame(b"two")].concat());
        let respond = move || {
            std::future::ready(
                HttpResponse::Ok().insert_header(("content-encoding", "zstd")).body(body.clone()),
            )
        };
        app.route("/orders", web::to(respond));
    });
    shop.order("k").header("accept-encoding", "zstd").await.ran(200);
    assert_eq!(shop.order("k").await.body, "one two");
}
