//! A test binary of its own, because it replaces the allocator.

use actix_web::{
    App, HttpResponse,
    dev::Service,
    rt::System,
    test::{TestRequest, init_service},
    web,
};
use actix_web_idempotency::{Idempotency, Idempotent, store::MemoryStore};

fn count(app: &impl Service<actix_http::Request>, system: &actix_web::rt::SystemRunner) -> u64 {
    let once = || {
        let request = TestRequest::post().to_request();
        allocation_counter::measure(|| assert!(system.block_on(app.call(request)).is_ok()))
            .count_total
    };
    // The first request fills actix's pools.
    once();
    once()
}

#[test]
fn a_request_without_a_key_allocates_nothing_more() {
    let system = System::new();
    let app = || App::new().service(web::resource("/").wrap(Idempotent).post(HttpResponse::Ok));
    let builder = Idempotency::builder().scope(|_| Some("all")).store(MemoryStore::isolated());
    let plain = App::new().service(web::resource("/").post(HttpResponse::Ok));
    let plain = system.block_on(init_service(plain));
    let wrapped = system.block_on(init_service(app().wrap(builder)));
    assert_eq!(count(&wrapped, &system), count(&plain, &system));
}
