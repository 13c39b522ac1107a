//! A deploy lets every handler finish, and ends.

use actix_web::{App, HttpResponse, dev::Service, web};
use actix_web_idempotency::Idempotent;
use rustix::process::Signal;
use tracing::{Instrument, Span};

use crate::support::{Backend, Server, pause, reset, until};

on_stores!([file, redis, postgres][handlers_finish_whenever_their_clients_leave]);

async fn handlers_finish_whenever_their_clients_leave(backend: Backend) {
    for (spelling, signal) in [("DATA", Signal::TERM), ("WRAP", Signal::INT)] {
        let mut leaving = backend.process(&[("DRAIN", "1"), (spelling, "1")]).await;
        let slow =
            |api: &crate::support::Api, key| api.order(key).user(spelling).doing("sleep=1500");
        let early = slow(&leaving, "early").write(usize::MAX).await.unwrap();
        let late = slow(&leaving, "late").write(usize::MAX).await.unwrap();
        let http2 = tokio::spawn(slow(&leaving.over_http2(), "http2").try_send());
        let patient = tokio::spawn(slow(&leaving, "patient").into_future());
        leaving.until_runs(4).await;
        reset(early);
        http2.abort();
        pause(50).await;

        let old = leaving.order("old").user(spelling).await.ran(201);
        leaving.signal(signal);
        until("new keys are refused", async || {
            leaving.order(&rand::random::<u64>().to_string()).await.status == 503
        })
        .await;
        leaving.order("new").user(spelling).await.refused(503, "store_unavailable");
        // In front of a wrapped marker, the outer layer would have to claim.
        assert_eq!(leaving.order("old").user(spelling).await.body == old.body, spelling == "DATA");
        reset(late);
        patient.await.unwrap().ran(201);
        assert!(leaving.exit().await.success());

        let next = backend.process(&[(spelling, "1")]).await;
        for key in ["early", "late", "http2", "patient"] {
            assert!(next.order(key).user(spelling).await.is_replay(), "{key}");
        }
        next.order("new").user(spelling).await.ran(201);
    }
}

#[actix_web::test]
async fn a_server_stops_while_clients_keep_coming_and_giving_up() {
    let backend = Backend::file().await;
    let mut leaving = backend.process(&[("DRAIN", "1")]).await;
    let api = leaving.clone();
    let crowd = tokio::spawn(async move {
        for key in 0..6000 {
            let Ok(socket) = api.order(&key.to_string()).doing("sleep=300").write(usize::MAX).await
            else {
                break;
            };
            pause(10).await;
            reset(socket);
        }
    });
    leaving.until_runs(20).await;
    leaving.signal(Signal::TERM);
    assert!(leaving.exit().await.success());
    crowd.await.unwrap();
    let output = leaving.output();
    assert_eq!(output.matches("\nstart ").count(), output.matches("\nend ").count());
    assert!(!output.contains("still running"));
}

#[actix_web::test]
async fn a_handler_keeps_its_span_after_its_client_has_gone() {
    tracing::subscriber::set_global_default(tracing_subscriber::registry()).unwrap();
    let builder = Backend::memory().await.builder().scope(|_| Some("all"));
    let shop = Server::of(move || {
        let name_the_span = async |state: web::Data<crate::support::shop::State>| {
            state.runs.fetch_add(1, std::sync::atomic::Ordering::SeqCst);
            state.gate.subscribe().wait_for(|is_open| *is_open).await.unwrap();
            HttpResponse::Ok().body(Span::current().metadata().map_or("none", |span| span.name()))
        };
        (App::new().service(web::resource("/orders").app_data(Idempotent).to(name_the_span)))
            .wrap(builder.clone())
            .wrap_fn(|request, next| next.call(request).instrument(tracing::info_span!("request")))
    });
    let socket = shop.order("k").write(usize::MAX).await.unwrap();
    shop.until_runs(1).await;
    reset(socket);
    pause(100).await;
    shop.open_gate().await;
    assert_eq!(shop.order("k").await.body, "request");
}
