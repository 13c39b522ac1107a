//! Stores each step's start and value under the operation's claim.

use bytes::Bytes;

use super::{held::Held, limit::within_limit};
use crate::{
    record::{Seal, StepList, StoredStep, Unsealed},
    store::{
        Error,
        transfer::{CALL_LIMIT, WRITES, time_for},
    },
};

pub(crate) enum Begun {
    /// An earlier attempt finished it, with this value.
    Finished(Bytes),
    Started {
        is_recovery: bool,
    },
}

pub(crate) async fn begin(
    list: &mut StepList,
    name: &str,
    seal: &Seal,
    claim: &mut Held,
) -> Result<Begun, Error> {
    let earlier = list.steps.iter().find(|step| step.name == name).map(|step| step.value.clone());
    match &earlier {
        Some(Some(value)) => return Ok(Begun::Finished(value.clone())),
        Some(None) => {}
        None => list.steps.push(StoredStep { name: name.to_owned(), value: None }),
    }
    // Even if the start is stored already: this is how a holder learns that it has lost its claim.
    store(list, seal, claim).await?;
    Ok(Begun::Started { is_recovery: earlier.is_some() || list.has_unknown_past })
}

pub(crate) async fn finish(
    list: &mut StepList,
    name: &str,
    value: Bytes,
    seal: &Seal,
    claim: &mut Held,
) -> Result<(), Error> {
    if let Some(step) = list.steps.iter_mut().find(|step| step.name == name) {
        step.value = Some(value);
    }
    store(list, seal, claim).await
}

async fn store(list: &StepList, seal: &Seal, claim: &mut Held) -> Result<(), Error> {
    let size = list.steps.iter().flat_map(|step| &step.value).map(Bytes::len).sum();
    let mut room = WRITES.room_for(size).await?;
    let trace = seal.close_aside(Unsealed::of(list)).await?;
    within_limit(CALL_LIMIT + time_for(trace.len()), claim.hold.checkpoint(trace))
        .await
        .inspect(|()| room.succeed())
}
