//! Senders that deliver an event until they get a 2xx.

use crate::support::Setup;

everywhere!(
    only_a_2xx_ends_an_event_and_nothing_of_it_is_shown,
    a_delivery_that_is_left_unread_does_not_hang
);

async fn only_a_2xx_ends_an_event_and_nothing_of_it_is_shown(setup: Setup) {
    let shop = setup.start_with(|builder| {
        builder.webhook("sender", |_, body| String::from_utf8(body[..2].into()).ok())
    });
    let deliver =
        |body: &str| shop.unkeyed().user(&rand::random::<u32>().to_string()).body(body.to_owned());
    for status in [400, 401, 404, 302] {
        deliver(&format!("e1 {status}")).doing(&format!("status={status}")).await.ran(status);
    }
    deliver("e1 failing").doing("status=500").await.ran(500);
    deliver("e1 real").doing("status=202 as=events").await.recovered(202);
    for again in
        [deliver("e1 changed"), deliver(&"e1".repeat(1 << 20)).header("content-type", "text/plain")]
    {
        let again = again.await;
        assert!(
            again.status == 202
                && again.is_replay()
                && again.body.is_empty()
                && again.header("location").is_none()
        );
    }

    deliver("e2 first").to("/steps").doing("fail=b").await.ran(502);
    deliver("e2 second").to("/steps").await.ran(201);
    assert_eq!(shop.runs().await, 6 + 4);
}

async fn a_delivery_that_is_left_unread_does_not_hang(setup: Setup) {
    let shop = setup.start_with(|builder| builder.webhook("sender", |_, _| Some("e1".to_owned())));
    for _ in 0..2 {
        assert_eq!(shop.unkeyed().doing("skip-body").without_end().await, "HTTP/1.1 201");
    }
    assert_eq!(shop.runs().await, 1);
}
