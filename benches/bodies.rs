//! Large requests and responses in process, beside SHA-256 alone.

mod support;

use std::time::Duration;

use actix_web::{App, HttpResponse, dev::Payload, rt::System, test, web};
use actix_web_idempotency::{Idempotent, store::MemoryStore};
use criterion::{Criterion, Throughput};
use futures_util::{StreamExt, stream};
use sha2::{Digest, Sha256};
use support::{builder, fresh_key, keyed, time_calls};

/// About what actix reads from a socket at a time.
const CHUNK: usize = 64 << 10;

async fn consume(mut body: web::Payload) -> HttpResponse {
    while body.next().await.is_some() {}
    HttpResponse::Created().finish()
}

fn json(size: usize) -> Vec<u8> {
    let item = r#"{"sku":"A-1001","quantity":2,"price":19.99,"note":"a \"gift\""}"#;
    format!("[{}]", vec![item; (size - 2) / (item.len() + 1)].join(",")).into()
}

fn form(size: usize) -> Vec<u8> {
    let head = "--XyZ\r\nContent-Disposition: form-data; name=\"file\"; filename=\"a.bin\"\r\n\r\n";
    [head.as_bytes(), &noise(size - 100), b"\r\n--XyZ--\r\n"].concat()
}

fn noise(size: usize) -> Vec<u8> {
    std::iter::repeat_with(rand::random::<u8>).take(size).collect()
}

fn main() {
    let (system, second) = (System::new(), Duration::from_secs(1));
    let mut criterion = (Criterion::default().sample_size(10))
        .warm_up_time(second / 4)
        .measurement_time(second)
        .configure_from_args();

    for size in [1 << 10, 100 << 10, 1 << 20, 10 << 20] {
        let mut group = criterion.benchmark_group(format!("{} KiB", size >> 10));
        group.throughput(Throughput::Bytes(size as u64));
        let bytes = web::Bytes::from(noise(size));
        group.bench_function("SHA-256 alone", |b| b.iter(|| Sha256::digest(&bytes)));

        let download = bytes.clone();
        let respond = move || std::future::ready(download.clone());
        let app = App::new()
            .wrap(
                builder().max_response_size(size).store(MemoryStore::isolated().max_size(8 << 30)),
            )
            .service(web::resource("/upload").app_data(Idempotent).post(consume))
            .service(web::resource("/download").app_data(Idempotent).post(respond));
        let app = system.block_on(test::init_service(app));

        for (name, media_type, body) in [
            ("raw", "application/octet-stream", bytes),
            ("JSON", "application/json", json(size).into()),
            ("multipart", "multipart/form-data; boundary=XyZ", form(size).into()),
        ] {
            let upload = || {
                let chunks: Vec<_> = body.chunks(CHUNK).map(|c| Ok(body.slice_ref(c))).collect();
                let head =
                    keyed("/upload", &fresh_key()).insert_header(("content-type", media_type));
                head.to_request()
                    .replace_payload(Payload::from(stream::iter(chunks).boxed_local()))
                    .0
            };
            group.bench_function(name, |b| time_calls(b, &system, &app, upload));
        }
        let first = || keyed("/download", &fresh_key()).to_request();
        group.bench_function("response, first", |b| time_calls(b, &system, &app, first));
        let retry = || keyed("/download", "same").to_request();
        group.bench_function("response, replay", |b| time_calls(b, &system, &app, retry));
    }
}
