//! One request in process, on the memory store, through each way of using the middleware.

mod support;

use std::{future::ready, time::Duration};

use actix_web::{App, FromRequest, HttpRequest, dev::Payload, rt::System, test, web};
use actix_web_idempotency::{Idempotent, RequireKey};
use criterion::Criterion;
use support::{builder, fresh_key, in_steps, keyed, order, time_calls};

struct User;

impl FromRequest for User {
    type Error = actix_web::Error;
    type Future = std::future::Ready<Result<Self, Self::Error>>;

    fn from_request(_: &HttpRequest, _: &mut Payload) -> Self::Future {
        ready(Ok(Self))
    }
}

fn routes(app: &mut web::ServiceConfig) {
    app.service(web::resource("/data").app_data(Idempotent).post(order))
        .service(web::resource("/wrap").wrap(Idempotent).post(order))
        .service(web::resource("/required").app_data(Idempotent).wrap(RequireKey).post(order))
        .service(web::resource("/steps").app_data(Idempotent).post(in_steps))
        .service(web::resource("/unmarked").post(order));
}

fn main() {
    let (system, second) = (System::new(), Duration::from_secs(1));
    let mut criterion = Criterion::default()
        .warm_up_time(second / 2)
        .measurement_time(second * 2)
        .configure_from_args();

    let wrapped =
        |builder| system.block_on(test::init_service(App::new().wrap(builder).configure(routes)));
    let default = wrapped(builder());

    for (name, path, app) in [
        ("app_data", "/data", &default),
        ("wrap", "/wrap", &default),
        ("wrap, at_routes_only", "/wrap", &wrapped(builder().at_routes_only())),
        ("scope_from", "/data", &wrapped(builder().scope_from(|_: User| Some("ann")))),
        ("RequireKey", "/required", &default),
        ("three steps", "/steps", &default),
        ("unmarked", "/unmarked", &default),
    ] {
        let first = || keyed(path, &fresh_key()).to_request();
        criterion.bench_function(&format!("first/{name}"), |b| time_calls(b, &system, app, first));
        if name != "unmarked" {
            let key = fresh_key();
            let retry = || keyed(path, &key).to_request();
            criterion
                .bench_function(&format!("replay/{name}"), |b| time_calls(b, &system, app, retry));
        }
    }
}
