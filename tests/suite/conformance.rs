use actix_web_idempotency::store::conformance;

use crate::support::Backend;

on_stores!([file, unsynced, memory, redis, postgres][passes]);

async fn passes(backend: Backend) {
    conformance::run(backend.store).await;
}
