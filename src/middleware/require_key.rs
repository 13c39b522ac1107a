use super::service::{Kind, transform};

/// Answers a POST, PUT, PATCH or DELETE without a key with 400 `missing_key`.
///
/// It does not mark the route; use it beside [`Idempotent`](struct@crate::Idempotent):
///
/// ```
/// use actix_web::{HttpResponse, web};
/// use actix_web_idempotency::{Idempotent, RequireKey};
///
/// web::resource("/payments").app_data(Idempotent).wrap(RequireKey).post(HttpResponse::Created);
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct RequireKey;

transform!(impl for RequireKey, |_this, service| Kind::RequireKey.around(service));
