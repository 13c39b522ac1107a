//! One step on its own, outside HTTP. Its value is its record.

use serde::{Serialize, de::DeserializeOwned};

use super::settings::{Fallback, Settings};
use crate::{
    digest,
    operation::{
        held::{Ending, Held},
        step::{Reason, Step, StepError, decode, encode},
        timing::Timing,
    },
    record::{Trace, Unsealed},
    store::{Claim, Error, RecordId, transfer::WRITES},
};

pub(crate) async fn once<T: Serialize + DeserializeOwned, E>(
    settings: &Settings,
    scope: String,
    key: String,
    work: impl AsyncFnOnce(Step) -> Result<T, E>,
) -> Result<T, StepError<E>> {
    let (options, mut timing) = (&settings.options, Timing::default());
    let id = RecordId::from(digest::finish(digest::of_fields(
        b'O',
        &[scope.as_bytes(), key.as_bytes()],
    )));
    let (seal, trace) = (settings.seal(id, &scope, key.as_bytes()), Trace::BARE);
    // The key is no name for a log.
    let fault = |reason: Reason| StepError::fault(&format!("record {id}"), reason);
    if scope.is_empty() || key.is_empty() {
        return Err(fault(Reason::Unnamed));
    }
    let _running = settings.gate.enter().ok_or_else(|| fault(Reason::ShuttingDown))?;

    let claimant = settings.claimant(id, &trace, options.ttl, || false);
    let (claim, is_recovery) = match claimant.claim(&mut timing).await {
        Ok(Claim::Won(hold)) => (Some(Held::new(id, hold)), false),
        Ok(Claim::Interrupted { hold, .. }) if options.when_interrupted == Fallback::Refuse => {
            Held::new(id, hold).end(Ending::Release, &mut timing).await;
            return Err(fault(Reason::Interrupted));
        }
        Ok(Claim::Interrupted { hold, .. }) => (Some(Held::new(id, hold)), true),
        Ok(Claim::Recorded(sealed)) => {
            let (_, plaintext) =
                seal.open_aside(sealed).await.map_err(|error| fault(error.into()))?;
            let value =
                postcard::from_bytes(&plaintext).map_err(|_| fault(Error::Damaged.into()))?;
            return decode(value).map_err(fault);
        }
        Ok(Claim::Busy) if options.when_busy.lets_run(id) => (None, false),
        Ok(Claim::Busy) => return Err(fault(Reason::Busy)),
        Err(_) if options.when_store_fails.lets_run(id) => (None, false),
        Err(error) => return Err(fault(error.into())),
    };

    let key = digest::derived_key([&scope, "", "", &key, ""]);
    let result = work(Step { key, is_recovery }).await.map_err(StepError::Failed);
    let Some(claim) = claim else {
        return result;
    };
    let encoded = result
        .and_then(|value| Ok((encode(&value, options.max_response_size).map_err(fault)?, value)));
    let (bytes, value) = match encoded {
        Ok(encoded) => encoded,
        Err(error) => {
            claim.end(Ending::Abandon, &mut timing).await;
            return Err(error);
        }
    };
    let mut room = WRITES.room_for(bytes.len()).await.unwrap_or_default();
    let sealed =
        seal.close_aside(Unsealed::of(&bytes)).await.map_err(|error| fault(error.into()))?;
    if claim.end(Ending::Record(sealed, options.ttl), &mut timing).await {
        room.succeed();
    }
    Ok(value)
}
