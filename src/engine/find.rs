//! Looks an operation up, for support or for its client.

use std::fmt;

use actix_web::{HttpResponse, http::StatusCode, web::Bytes};
use futures_util::future::try_join_all;

use super::settings::Settings;
use crate::{
    key::{Key, Place, without_names},
    operation::limit::within_limit,
    record::{EarlierAttempt, Record, Reply},
    store::{Error, RecordId, Stored, transfer::CALL_LIMIT},
    version::Version,
};

/// How many layers of one kind can lie around a route and still be looked at.
const DEPTHS: u8 = 8;

/// Where an operation stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum OperationState {
    /// A request holds its key.
    Running,
    /// An attempt failed or was cut off. It may have done part or all of the work.
    Interrupted,
    /// It has a record.
    Done,
}

/// An operation, as [`Idempotency::find`](crate::Idempotency::find) found it.
#[derive(Clone)]
pub struct FoundOperation {
    id: RecordId,
    state: OperationState,
    steps: Vec<String>,
    record: Option<(Version, Bytes)>,
}

impl FoundOperation {
    /// Where it stands.
    pub fn state(&self) -> OperationState {
        self.state
    }

    /// Its id, for [`forget`](crate::Idempotency::forget) and for searching the log.
    pub fn record_id(&self) -> RecordId {
        self.id
    }

    /// The names of its finished [steps](crate::Steps), in the order of their start. The record ends
    /// them, so an operation that is done has none.
    pub fn steps(&self) -> &[String] {
        &self.steps
    }

    /// The response that a retry would get, if it is done and that was kept.
    pub fn response(&self) -> Option<HttpResponse> {
        match self.reply()? {
            Reply::Kept(kept) => kept.replay(&self.record.as_ref()?.1).ok(),
            _ => None,
        }
    }

    /// The response's status, which is known even if its body was too large to keep.
    pub fn status(&self) -> Option<StatusCode> {
        match self.reply()? {
            Reply::NotKept { status, .. } => StatusCode::from_u16(status).ok(),
            _ => Some(self.response()?.status()),
        }
    }

    fn reply(&self) -> Option<Reply<'_>> {
        let (version, plaintext) = self.record.as_ref()?;
        Some(Record::read(*version, plaintext).ok()?.reply)
    }
}

impl fmt::Debug for FoundOperation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut out = f.debug_struct("FoundOperation");
        out.field("record_id", &self.id)
            .field("state", &self.state)
            .field("steps", &self.steps)
            .finish_non_exhaustive()
    }
}

pub(crate) async fn find(
    settings: &Settings,
    scope: &str,
    method: &str,
    route: &str,
    key: String,
) -> Result<Option<FoundOperation>, Error> {
    let Some(key) = Key::from_text(key).ok().filter(|_| !scope.is_empty()) else {
        return Ok(None);
    };
    // As actix does with a pattern that is declared without it.
    let route = &format!("/{}", route.strip_prefix('/').unwrap_or(route));
    let (route, is_standard_header) = (without_names(route), settings.options.key.is_standard());
    let places = (0..DEPTHS).flat_map(|depth| {
        [false, true].map(|is_marker| Place { depth, is_marker, is_standard_header })
    });
    let ids: Vec<_> = places.map(|place| key.record_id(place, scope, method, &route)).collect();
    let peeks: Vec<_> =
        ids.iter().map(|id| within_limit(CALL_LIMIT, settings.store.peek(*id))).collect();
    let found = ids
        .into_iter()
        .zip(try_join_all(peeks).await?)
        .filter_map(|(id, stored)| Some((id, stored?)));
    // An outer layer may hold or have left a trace of its own. Among equals the innermost counts.
    let Some((id, stored)) = found.max_by_key(|(_, stored)| match stored {
        Stored::Interrupted(_) => 0,
        Stored::Held(_) => 1,
        Stored::Recorded(_) => 2,
    }) else {
        return Ok(None);
    };

    let seal = settings.seal(id, scope, key.as_bytes());
    let (state, trace) = match stored {
        Stored::Held(trace) => (OperationState::Running, trace),
        Stored::Interrupted(trace) => (OperationState::Interrupted, trace),
        Stored::Recorded(sealed) => {
            let record = Some(seal.open_aside(sealed).await?);
            return Ok(Some(FoundOperation {
                id,
                state: OperationState::Done,
                steps: Vec::new(),
                record,
            }));
        }
    };
    let steps = match EarlierAttempt::read(trace, &seal).await? {
        EarlierAttempt::Steps(steps) => steps.finished(),
        _ => Vec::new(),
    };
    Ok(Some(FoundOperation { id, state, steps, record: None }))
}
