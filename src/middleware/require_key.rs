use super::service::{Kind, transform};

/// Answers a POST, PUT, PATCH or DELETE without a key with 400 `missing_key`, and one whose caller
/// is not known with the `scope_from` extractor's refusal, or else 403 `no_scope`. So wrap
/// authentication around it.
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
