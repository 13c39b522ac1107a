//! What a request without a key adds to a bare call, beside the least that such a middleware does.
//! The differences are smaller than the machine's drift, so the apps take turns.

mod support;

use std::{hint::black_box, rc::Rc, time::Duration};

use actix_web::{
    App,
    dev::{Extensions, Service, ServiceRequest},
    http::header::HeaderName,
    test::init_service,
    web,
};
use actix_web_idempotency::{IDEMPOTENCY_KEY, Idempotent};
use support::{builder, order, percentile, time_of, unkeyed};

const ROUNDS: usize = 5000;
const CALLS: u32 = 64;

fn routes(app: &mut web::ServiceConfig) {
    app.service(web::resource("/").app_data(Idempotent).post(order));
}

fn look(request: &ServiceRequest) {
    static KEY: HeaderName = IDEMPOTENCY_KEY;
    black_box(request.headers().contains_key(&KEY));
}

#[actix_web::main]
async fn main() {
    let app = || App::new().configure(routes);
    let bare = init_service(app()).await;
    let looking = app().wrap_fn(|request, next| {
        look(&request);
        next.call(request)
    });
    let looking = init_service(looking).await;
    // Extractors and markers further in must find the settings.
    let mut settings = Extensions::new();
    settings.insert("settings");
    let settings = Rc::new(settings);
    let leaving = app().wrap_fn(move |mut request, next| {
        look(&request);
        request.add_data_container(Rc::clone(&settings));
        next.call(request)
    });
    let leaving = init_service(leaving).await;
    let ours = init_service(app().wrap(builder())).await;

    let (request, mut rounds) = (|| unkeyed("/").to_request(), Vec::new());
    for _ in 0..ROUNDS {
        let base = time_of(CALLS.into(), &bare, request).await;
        let added = |time: Duration| time.saturating_sub(base);
        rounds.push([
            base,
            added(time_of(CALLS.into(), &looking, request).await),
            added(time_of(CALLS.into(), &leaving, request).await),
            added(time_of(CALLS.into(), &ours, request).await),
        ]);
    }
    let names = ["a bare call", "added by a look", "added by a look and app data", "added by ours"];
    for (column, name) in names.iter().enumerate() {
        let mut times = Vec::from_iter(rounds.iter().map(|round| round[column]));
        println!("{name}: {:?}", percentile(&mut times, 50) / CALLS);
    }
}
