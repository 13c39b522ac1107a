//! What each shape of body costs a worker, beside the same number of plain bytes. For JSON, the floor
//! is what it costs only to check the syntax and hash the bytes.

mod support;

use std::{hint::black_box, time::Instant};

use actix_web::{App, HttpResponse, test::init_service, web};
use actix_web_idempotency::Idempotent;
use jiter::Jiter;
use rand::seq::SliceRandom;
use sha2::{Digest, Sha256};
use support::{builder, call, fresh_key, keyed, percentile};

const JSON: &str = "application/json";
const FIELDS: &str = "application/x-www-form-urlencoded";
const FORM: &str = "multipart/form-data; boundary=b";

/// As many items as fit, in random order.
fn filled(size: usize, [start, between, end]: [&str; 3], item: impl Fn(usize) -> String) -> String {
    let mut room = size - start.len() - end.len();
    let fits = |item: &String| {
        room.checked_sub(item.len() + between.len()).map(|left| room = left).is_some()
    };
    let mut items: Vec<_> = (0..).map(item).take_while(fits).collect();
    items.shuffle(&mut rand::rng());
    [start, &items.join(between), end].concat()
}

fn shapes(size: usize) -> Vec<(&'static str, &'static str, String)> {
    let (array, object, fields) = (["[", ",", "]"], ["{", ",", "}"], ["", "&", ""]);
    let order = |n| {
        format!(
            r#"{{"sku":"A-{n}","quantity":2,"price":19.99,"note":"leave it at the door, please","gift":false}}"#
        )
    };
    let nested = |inside: &str| r#"{"b":"#.repeat(60) + inside + &r#","a":0}"#.repeat(60);
    let shuffled = |_| filled(80, object, |n| format!(r#""{n:x}":0"#));
    let part = |n| format!("--b\r\nContent-Disposition: form-data; name=\"f{n}\"\r\n\r\n1\r\n");
    let parameters =
        |_| format!("--b\r\nContent-Disposition: form-data{}\r\n\r\n\r\n", ";a=b".repeat(200));
    vec![
        ("plain bytes", "application/octet-stream", "x".repeat(size)),
        ("JSON, orders", JSON, filled(size, array, order)),
        (
            "JSON, text",
            JSON,
            filled(size, array, |_| format!("{:?}", "some \"text\"\n".repeat(20))),
        ),
        ("JSON, digits", JSON, filled(size, array, |n| (n % 10).to_string())),
        ("JSON, many keys", JSON, filled(size, object, |n| format!(r#""{n:x}":0"#))),
        (
            "JSON, keys with one prefix",
            JSON,
            filled(size, object, |n| format!(r#""customer_field_{n}":0"#)),
        ),
        ("JSON, tiny objects", JSON, filled(size, array, |_| r#"{"b":0,"a":0}"#.to_owned())),
        ("JSON, deep", JSON, nested(&format!("{:?}", "x".repeat(size - 800)))),
        ("JSON, many deep", JSON, filled(size, array, |_| nested("0"))),
        ("JSON, shuffled objects", JSON, filled(size, array, shuffled)),
        ("JSON, two names", JSON, filled(size, object, |n| [r#""":0"#, r#""a":0"#][n % 2].into())),
        (
            "JSON, mixed",
            JSON,
            filled(size, array, |n| ["0", "1", "-1", "[]", "{}", r#""""#][n % 6].into()),
        ),
        ("fields, ordinary", FIELDS, filled(size, fields, |n| format!("item%5B{n}%5D=two+words"))),
        ("fields, tiny", FIELDS, filled(size, fields, |n| format!("{n:x}="))),
        (
            "fields, bare names",
            FIELDS,
            filled(size, fields, |n| {
                (0..3).map(|digit| char::from(b'@' + (n >> (6 * digit)) as u8 % 64)).collect()
            }),
        ),
        ("fields, empty", FIELDS, "&".repeat(size)),
        ("form, many parts", FORM, filled(size, ["", "", "--b--"], part)),
        ("form, many parameters", FORM, filled(size, ["", "", "--b--"], parameters)),
    ]
}

#[actix_web::main]
async fn main() {
    let route = web::resource("/").app_data(Idempotent).post(HttpResponse::Created);
    let app = init_service(App::new().wrap(builder()).service(route)).await;
    for size in [1 << 10, 30 << 10, 1 << 20] {
        let mut plain = None;
        for (name, media_type, body) in shapes(size) {
            let (body, mut times, mut floors) = (web::Bytes::from(body), Vec::new(), Vec::new());
            for _ in 0..(20 << 20) / size.max(20 << 10) + 10 {
                let request = keyed("/", &fresh_key()).insert_header(("content-type", media_type));
                let (request, started) =
                    (request.set_payload(body.clone()).to_request(), Instant::now());
                call(&app, request).await;
                times.push(started.elapsed());

                let started = Instant::now();
                assert!(media_type != JSON || Jiter::new(&body).next_skip().is_ok());
                black_box(Sha256::digest(&body));
                floors.push(started.elapsed());
            }
            let (time, floor) = (percentile(&mut times, 50), percentile(&mut floors, 50));
            let plain = *plain.get_or_insert(time);
            println!(
                "{:5} KiB, {name:28} {time:8.1?} {:4.1}x, floor {:.1}x",
                size >> 10,
                time.div_duration_f64(plain),
                floor.div_duration_f64(plain)
            );
        }
    }
}
