//! A handler of three steps.

use std::{io::Write, sync::atomic::Ordering::SeqCst};

use actix_web::{
    HttpRequest, HttpResponse, Result, error::InternalError, http::StatusCode, rt::time::sleep, web,
};
use actix_web_idempotency::{IdempotencyKey, Step, Steps};
use futures_util::{StreamExt, future::try_join_all};
use serde_json::json;

use super::{Script, State, respond};

/// `hold=`, `fail=` and `panic=` name a step. Each value is the request's key, the step's key, whether it
/// was told, and a random number.
pub(crate) async fn in_steps(
    request: HttpRequest,
    mut body: web::Payload,
    key: Option<IdempotencyKey>,
    steps: Steps,
    state: web::Data<State>,
) -> Result<HttpResponse> {
    let (script, key) = (Script::of(&request), key.as_ref().map_or("", IdempotencyKey::as_str));
    while script.get("skip-body").is_none() && body.next().await.transpose()?.is_some() {}
    let note = |event: &str, name: &str, is_recovery: bool| {
        if state.keeps_ledger {
            let line = format!("{event} {key} {} {is_recovery} {name}\n", std::process::id());
            let _ = std::io::stdout().write_all(line.as_bytes());
        }
    };
    let work = async |name: &str, step: Step| {
        note("step", name, step.is_recovery());
        state.runs.fetch_add(1, SeqCst);
        if script.get("hold").is_some_and(|step| step == name || step.is_empty()) {
            state.gate.subscribe().wait_for(|is_open| *is_open).await.unwrap();
        }
        sleep(script.millis("sleep").unwrap_or_default() / 3).await;
        assert!(script.get("panic") != Some(name), "the test asked for a panic");
        if script.get("fail") == Some(name) {
            return Err(InternalError::new(
                "a step failed",
                script.status("with").unwrap_or(StatusCode::BAD_GATEWAY),
            ));
        }
        Ok((key.to_owned(), step.key().to_owned(), step.is_recovery(), rand::random::<u32>()))
    };
    let run = async |name| {
        let value = steps.run(name, async |step| work(name, step).await).await;
        value.inspect(|_| note("finished", name, false))
    };
    let names = script.get("steps").unwrap_or("a,b,c").split_terminator(',');
    let mut values = Vec::new();
    if script.get("together").is_some() {
        values = try_join_all(names.map(&run)).await?;
    } else {
        for name in names {
            values.push(run(name).await?);
        }
    }
    Ok(respond(&script, 0, json!(values).to_string().into()))
}
