//! The stored formats, pinned. A failure here means that a deploy would turn retries into second
//! orders: add a migration, and never change the fixture.

use std::{path::Path, process::Command};

use actix_web::http::header::HeaderName;
use sha2::{Digest, Sha256};

use crate::support::{Backend, Call, Server, Spelling, shop};

fn copy_of(fixture: &str) -> tempfile::TempDir {
    let (dir, source) =
        (tempfile::tempdir().unwrap(), concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures"));
    let copy =
        Command::new("cp").arg("-rT").arg(Path::new(source).join(fixture)).arg(dir.path()).status();
    assert!(copy.unwrap().success());
    dir
}

/// Each way of storing an operation: its request, and what its handler was told to do.
fn operations(dir: &Path) -> (Vec<Server>, Vec<(Call, &'static str)>) {
    let builder = shop::builder().cache_dir(dir).ttl(u64::MAX);
    let custom = (builder.clone().header(HeaderName::from_static("x-key")))
        .scope(|_| Some("all"))
        .fingerprint(|_, body| body[..1].to_vec());
    let servers = vec![
        Server::shop(builder.clone(), Spelling::Data),
        Server::shop(builder, Spelling::Wrap),
        Server::shop(custom, Spelling::Data),
    ];
    let [data, wrap, custom] = &servers[..] else { unreachable!() };
    let operations = vec![
        (
            data.order("json")
                .to("/orders/7/pay?a=1")
                .body(r#"{"b":[1.0,null,true,false],"a":"é"}"#),
            "",
        ),
        (data.order("bytes").header("content-type", "Text/Plain; charset=utf-8"), "as=binary"),
        (data.order("form").form("x", b"file"), ""),
        (data.order("streamed-form").form("x", &vec![1; 2 << 20]), ""),
        (data.order("streamed").body(vec![1; 2 << 20]), ""),
        (data.order("large"), "size=8200"),
        (wrap.order("wrapped").method("PUT"), ""),
        (custom.unkeyed().header("x-key", "custom"), ""),
        (data.order("not-kept"), "as=events"),
        (data.order("interrupted"), "disposition=Unknown"),
    ];
    (servers, operations)
}

/// Requests that the versions judge differently: each as it was first sent, and built again.
fn respellings(dir: &Path) -> (Vec<Server>, Vec<[Call; 2]>) {
    let builder = shop::builder().cache_dir(dir).ttl(u64::MAX);
    let by_header = builder.clone().scope(|caller| caller.header("x-tenant"));
    let servers = vec![
        Server::shop(builder, Spelling::Data),
        Server::shop(by_header.clone(), Spelling::Data),
        Server::shop(by_header, Spelling::Wrap),
    ];
    let [shop, data, wrap] = &servers[..] else { unreachable!() };
    let mut pairs = Vec::new();
    for (kind, script) in [("record", ""), ("trace", "disposition=Unknown")] {
        let call = |shop: &Server, name| {
            shop.order(&format!("{kind}-{name}")).header("x-tenant", "t").doing(script)
        };
        pairs.extend([
            ["/orders?b=x+y&a=1", "/orders?a=1&b=x%20y"].map(|path| call(shop, "query").to(path)),
            ["b=x+y&a=1", "a=1&b=x%20y"].map(|body| call(shop, "form").urlencoded(body)),
            [1, 2].map(|time| call(shop, "gzip").gzipped(time)),
            ["/orders?a=%6A", "/orders?a=j"]
                .map(|path| call(shop, "upload").to(path).body(vec![1; 2 << 20])),
            ["id=1", "id=2"].map(|cookie| call(data, "cookie").header("cookie", cookie)),
            ["ann.1", "ann.2"].map(|token| call(wrap, "token").user(token)),
        ]);
    }
    (servers, pairs)
}

#[actix_web::test]
async fn each_version_is_judged_by_its_own_rules() {
    const REPLAY: u16 = 0;
    for (fixture, expected) in [
        ("v1-rules", [422, 422, 422, 422, REPLAY, REPLAY, 422, 422, 422, 201, 201, 201]),
        ("v2", [REPLAY, REPLAY, REPLAY, REPLAY, 403, 403, 201, 201, 201, 201, 201, 201]),
    ] {
        let dir = copy_of(fixture);
        let (_servers, pairs) = respellings(dir.path());
        for (index, ([first, again], expected)) in pairs.into_iter().zip(expected).enumerate() {
            let reply = again.await;
            assert_eq!(
                if reply.is_replay() { REPLAY } else { reply.status },
                expected,
                "{fixture} {index}"
            );
            match index {
                ..6 => assert!(first.await.is_replay(), "{fixture} {index}"),
                _ => drop(first.await.recovered(201)),
            }
        }
    }
}

#[actix_web::test]
async fn a_stored_directory_opens_whole() {
    assert_eq!(
        bodies_in("v1").await,
        "d09e0419420697739f41ce64a33aa36bc0dcbb4afb98b29fe7a854920e38c719"
    );
    assert_eq!(
        bodies_in("v2").await,
        "923784329492b8e5f448d00c429736d2343c4f5da01b587869767f73415c87c8"
    );
}

async fn bodies_in(fixture: &str) -> String {
    let dir = copy_of(fixture);
    let (_servers, operations) = operations(dir.path());
    let mut bodies = Sha256::new();
    for (call, script) in operations {
        let reply = call.await;
        match script {
            "as=events" => {
                assert_eq!(reply.refused(410, "response_not_kept").json()["original_status"], 201)
            }
            "disposition=Unknown" => drop(reply.recovered(201)),
            _ => {
                assert!(reply.status == 201 && reply.is_replay(), "{script}: {:?}", reply.body);
                assert_eq!(Vec::from_iter(reply.headers.get_all("x-tag")), ["b", "a", "c"]);
                bodies.update(reply.body);
            }
        }
    }
    hex::encode(bodies.finalize())
}

#[actix_web::test]
async fn record_ids_and_derived_keys_stay_the_same() {
    let reply = Backend::memory().await.shop().order("k").to("/orders/7/pay").await;
    assert_eq!(
        reply.header("x-record"),
        Some("fa9a20fa82907afb73a70687c346a25e8ac0b8d5fbddeeb8169791104f215962")
    );
    assert_eq!(reply.json()["derived"][0], "a161ce9a-63e6-42e5-ac1b-4fa93bf444ad");
}
