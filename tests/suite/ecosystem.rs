//! One app with sessions, identity, bearer authentication, CORS and multipart forms.

use std::sync::atomic::Ordering::SeqCst;

use actix_cors::Cors;
use actix_identity::{Identity, IdentityMiddleware};
use actix_multipart::form::{MultipartForm, bytes::Bytes, text::Text};
use actix_session::{Session, SessionMiddleware, storage::CookieSessionStore};
use actix_web::{
    App, HttpMessage, HttpRequest, HttpResponse, cookie::Key, dev::ServiceRequest,
    error::ErrorUnauthorized, web,
};
use actix_web_httpauth::{extractors::bearer::BearerAuth, middleware::HttpAuthentication};
use actix_web_idempotency::{IDEMPOTENCY_KEY, IDEMPOTENCY_REPLAYED, Idempotency, Idempotent};

use crate::support::{Reply, Server, shop::State};

#[derive(MultipartForm)]
struct Upload {
    note: Text<String>,
    file: Bytes,
}

async fn upload(
    user: Identity,
    session: Session,
    form: MultipartForm<Upload>,
    state: web::Data<State>,
) -> HttpResponse {
    let run = state.runs.fetch_add(1, SeqCst);
    session.insert("last", run).unwrap();
    let text = format!("{run} {} {} {}", user.id().unwrap(), *form.note, form.file.data.len());
    HttpResponse::Created().insert_header(("set-cookie", "receipt=1")).body(text)
}

fn session_cookie(reply: &Reply) -> String {
    let cookies = reply.headers.get_all("set-cookie").iter().map(|value| value.to_str().unwrap());
    cookies
        .map(|cookie| cookie.split(';').next().unwrap())
        .find(|c| c.starts_with("id="))
        .unwrap()
        .to_owned()
}

#[actix_web::test]
async fn a_retry_replays_without_cookies_and_not_after_logout() {
    let (dir, secret) = (tempfile::tempdir().unwrap(), Key::generate());
    let builder =
        Idempotency::builder().scope_from(|user: Identity| user.id().ok()).cache_dir(dir.path());
    let shop = Server::of(move || {
        let bearer = HttpAuthentication::bearer(
            async |request: ServiceRequest, auth: BearerAuth| match auth.token() {
                "ann" => Ok(request),
                _ => Err((ErrorUnauthorized("bad token"), request)),
            },
        );
        let log_in = async |request: HttpRequest| {
            Identity::login(&request.extensions(), "ann".to_owned()).map(|_| "in")
        };
        let log_out = async |user: Identity| (user.logout(), "out").1;
        let cors = Cors::default()
            .allow_any_origin()
            .allowed_header(IDEMPOTENCY_KEY)
            .expose_headers([IDEMPOTENCY_REPLAYED]);
        App::new()
            .route("/login", web::post().to(log_in))
            .route("/logout", web::post().to(log_out))
            .service(web::resource("/data").app_data(Idempotent).post(upload))
            .service(web::resource("/wrap").wrap(Idempotent).wrap(bearer).post(upload))
            .wrap(builder.clone())
            .wrap(IdentityMiddleware::default())
            .wrap(SessionMiddleware::new(CookieSessionStore::default(), secret.clone()))
            .wrap(cors)
    });

    let cookie = session_cookie(&shop.unkeyed().to("/login").await);
    let logged_out = session_cookie(&shop.unkeyed().to("/logout").header("cookie", &cookie).await);
    for (path, size) in [("/data", 10), ("/wrap", 10), ("/data", 1_500_000), ("/wrap", 1_500_000)] {
        let call = |boundary| {
            let call = shop.order(&size.to_string()).to(path).form(boundary, &vec![1; size]);
            call.header("cookie", &cookie).header("origin", "https://app.example")
        };
        let first = call("one").chunked(50_000).await.ran(201);
        assert_eq!(first.headers.get_all("set-cookie").iter().count(), 2);
        let retry = call("two").await.replays(&first);
        assert_eq!(retry.header("access-control-expose-headers"), Some("idempotency-replayed"));
        if size == 10 {
            assert_eq!(call("one").header("cookie", &logged_out).await.status, 401);
            assert_eq!(call("one").user("eve").await.status == 401, path == "/wrap");
        }
    }
    assert_eq!(shop.runs().await, 4);
}
