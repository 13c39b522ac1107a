//! What is replayed, and what counts as the same request.

use crate::support::{Reply, Setup, pause};

everywhere!(
    a_retry_gets_the_first_response,
    another_request_under_the_key_is_refused,
    an_honest_retry_matches,
    keys_belong_to_a_scope_a_method_and_a_route,
    a_bad_key_is_refused,
    only_final_statuses_are_recorded,
    a_body_that_is_not_kept_never_runs_again,
    other_requests_pass_and_leave_nothing,
    a_record_expires,
);

async fn a_retry_gets_the_first_response(setup: Setup) {
    let shop = setup.start();
    let scripts = [
        "",
        "status=204 as=empty",
        "status=303 as=empty",
        "as=binary",
        "as=stream",
        "size=4194304",
        "as=stream size=100000",
    ];
    for (index, script) in scripts.into_iter().enumerate() {
        let first = shop.order(&index.to_string()).doing(script).await;
        assert_eq!((first.is_replay(), first.header("set-cookie")), (false, Some("session=1")));
        // The token has been refreshed in between.
        let retry = shop.order(&index.to_string()).user("ann.fresh").await.replays(&first);
        assert_eq!(Vec::from_iter(retry.headers.get_all("x-tag")), ["b", "a", "c"]);
        assert_eq!(retry.headers.get("x-binary"), first.headers.get("x-binary"));
    }
    assert_eq!(shop.runs().await, scripts.len() as u64);

    let first = shop.order("hop").doing("as=hop").await.ran(201);
    let retry = shop.order("hop").await.replays(&first);
    assert_eq!((retry.header("x-hop"), retry.header("keep-alive")), (None, None));
    assert_ne!(retry.header("date"), first.header("date"));
}

async fn another_request_under_the_key_is_refused(setup: Setup) {
    let shop = setup.start();
    let upload = |last| [vec![7; 3 << 20], vec![last]].concat();
    let call = |key| shop.order(key).header("origin", "https://app.example");
    let pairs = [
        (call("path").to("/orders/7/pay"), call("path").to("/orders/8/pay")),
        (call("query").to("/orders?dry=1"), call("query")),
        (call("number").body("[9007199254740992]"), call("number").body("[9007199254740993]")),
        (call("spelling").body("[1.0]"), call("spelling").body("[1.00]")),
        (call("order").body("[1,2]"), call("order").body("[2,1]")),
        (call("twice").body(r#"{"a":1,"a":2}"#), call("twice").body(r#"{"a":2,"a":1}"#)),
        (call("type"), call("type").header("content-type", "text/plain")),
        (call("form").form("x", b"1"), call("form").form("x", b"2")),
        (call("upload").body(upload(1)), call("upload").body(upload(2))),
        (call("big-form").form("x", &upload(1)), call("big-form").form("x", &upload(2))),
    ];
    for (first, other) in pairs.clone() {
        let original = first.clone().await.ran(201);
        let refusal = other.await.refused(422, "key_reused");
        assert_eq!(refusal.header("access-control-allow-origin"), Some("https://app.example"));
        assert_eq!(refusal.json()["record_id"].as_str(), original.header("x-record"));
        first.await.replays(&original);
    }
    assert_eq!(shop.runs().await, pairs.len() as u64);
}

async fn an_honest_retry_matches(setup: Setup) {
    let shop = setup.start();
    let first = shop.order("json").body(r#"{"a":1,"b":"é"}"#).await.ran(201);
    let retry = shop.order("json").body("{ \"b\": \"\\u00e9\",\r\n\t\"a\": 1 }\n");
    retry
        .header("content-type", "Application/JSON; charset=utf-8")
        .chunked(3)
        .await
        .replays(&first);

    // The middle size is read ahead with the short boundary, and streamed with the long one.
    for size in [100, (1 << 20) - 200, 3 << 20] {
        let (key, file) = (size.to_string(), vec![b'\r'; size]);
        let first = shop.order(&key).form("x", &file).await.ran(201);
        shop.order(&key).form(&"y".repeat(70), &file).chunked(size / 7).await.replays(&first);
    }
    assert_eq!(shop.runs().await, 4);
}

async fn keys_belong_to_a_scope_a_method_and_a_route(setup: Setup) {
    let shop = setup.start();
    let calls = [
        shop.order("c").user("a_b"),
        shop.order("b_c").user("a"),
        shop.order("c"),
        shop.order("C"),
        shop.order("\"c\""),
        shop.order(&"c".repeat(255)),
        shop.order("c").to("/refunds"),
        // `GET /w/{id}` is registered before this.
        shop.order("c").to("/w/action"),
        shop.order("c").method("PUT"),
        shop.order("c").method("PATCH"),
        shop.order("c").method("DELETE").body(""),
    ];
    for call in calls.clone() {
        let first = call.clone().await.ran(201);
        call.await.replays(&first);
    }
    assert_eq!(shop.runs().await, calls.len() as u64);
}

async fn a_bad_key_is_refused(setup: Setup) {
    let shop = setup.start();
    for (key, cause) in [("", "empty"), ("a b", "space"), ("é", "ASCII"), (&"k".repeat(256), "255")]
    {
        let refusal = shop.order(key).await.refused(400, "invalid_key");
        assert!(refusal.json()["detail"].as_str().unwrap().contains(cause));
    }
    let twice = shop.order("k").request().header("idempotency-key", "l");
    Reply::of(twice).await.unwrap().refused(400, "invalid_key");
    shop.unkeyed().to("/strict").await.refused(400, "missing_key");

    // A client that reads only after it has sent a large body.
    for call in [shop.order("a b"), shop.unkeyed().to("/strict")] {
        assert_eq!(call.body(vec![0; 5 << 20]).status_line(usize::MAX).await, "HTTP/1.1 400");
    }
    assert_eq!(shop.runs().await, 0);
    let first = shop.order("k").to("/strict").await.ran(201);
    let repeated = shop.order("k").to("/strict").request().header("idempotency-key", "k");
    Reply::of(repeated).await.unwrap().replays(&first);
    shop.unkeyed().to("/strict").method("GET").await.ran(201);
}

async fn only_final_statuses_are_recorded(setup: Setup) {
    let shop = setup.start();
    let cases = [400, 404, 409, 422].map(|status| (status, "", true)).into_iter();
    let curable =
        [401, 403, 406, 407, 408, 411, 412, 415, 416, 417, 421, 423, 425, 426, 428, 429, 431];
    let cases = cases.chain(curable.map(|status| (status, "", false))).chain([
        (409, "retry-after", false),
        (202, "retry-after", true),
        (500, "disposition=Record", true),
        (500, "disposition=Release", false),
        (200, "disposition=Release", false),
    ]);
    for (status, extra, is_recorded) in cases {
        let call = shop.order(&format!("{status}{extra}"));
        let first = call.clone().doing(&format!("status={status} {extra}")).await.ran(status);
        match is_recorded {
            true => call.await.replays(&first),
            false => call.body("[\"even another request\"]").await.ran(201),
        };
    }
    assert_eq!(shop.runs().await, 26 + 20);
}

async fn a_body_that_is_not_kept_never_runs_again(setup: Setup) {
    let shop = setup.start_with(|builder| builder.max_response_size(1000));
    let scripts = ["size=1001", "as=stream size=1001", "as=events", "as=stream pause=1200"];
    for (index, script) in scripts.into_iter().enumerate() {
        let call = shop.order(&index.to_string());
        let first = call.clone().doing(script).await.ran(201);
        assert!(first.json()["id"].is_number(), "the first response is served whole");
        let retry = call.clone().await.refused(410, "response_not_kept");
        assert_eq!(retry.header("location"), first.header("location"));
        assert_eq!(retry.json()["original_status"], 201);
        call.body("[]").await.refused(422, "key_reused");
    }

    let mut broken = shop.order("broken").doing("as=broken").request().send().await.unwrap();
    assert!(broken.chunk().await.unwrap().is_some());
    assert!(broken.bytes().await.is_err());
    shop.order("broken").await.refused(410, "response_not_kept");
    assert_eq!(shop.runs().await, 5);
}

async fn other_requests_pass_and_leave_nothing(setup: Setup) {
    let shop = setup.start();
    let handle = setup.backend.builder().build().unwrap();
    let anonymous = shop.order("k").without("authorization");
    for call in
        [shop.unkeyed(), shop.order("k").method("GET"), shop.order("k").to("/unmarked"), anonymous]
    {
        call.clone().await.ran(201);
        if let Some(id) = call.await.ran(201).header("x-record") {
            assert!(!handle.forget(id.parse().unwrap()).await.unwrap());
        }
    }
    assert_eq!(shop.runs().await, 8);
}

async fn a_record_expires(setup: Setup) {
    let (shop, brief) = (setup.start(), setup.start_with(|builder| builder.ttl(1)));
    let lasting = shop.order("lasting").await.ran(201);
    shop.order("k").to("/brief").await.ran(201);
    brief.order("k").await.ran(201);
    pause(1100).await;
    shop.order("k").to("/brief").body("[]").await.ran(201);
    brief.order("k").await.ran(201);
    shop.order("lasting").await.replays(&lasting);

    let handle = setup.backend.builder().build().unwrap();
    assert!(handle.forget(lasting.header("x-record").unwrap().parse().unwrap()).await.unwrap());
    shop.order("lasting").await.ran(201);
}
