//! A won claim, and its end.

use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBuilder};
use bytes::Bytes;
use futures_util::FutureExt;
use tokio::{task::JoinHandle, time::sleep};

use super::{holders::Holder, limit::within_limit, shutdown::Running, timing::Timing};
use crate::store::{
    Error, Hold, RecordId,
    transfer::{CALL_LIMIT, WRITES, time_for},
};

const RECORD_RETRIES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(50))
    .with_max_delay(Duration::from_secs(1))
    .with_jitter()
    .without_max_times();
const RECORD_RETRY_TIME: Duration = Duration::from_secs(60);

/// Dropped, it leaves its trace.
pub(crate) struct Held {
    pub(crate) hold: Box<dyn Hold>,
    /// Declared after the hold, so that waiters wake once that has ended.
    holder: Holder,
}

pub(crate) enum Ending {
    /// With the record's TTL.
    Record(Bytes, Duration),
    /// Nothing happened.
    Release,
    /// Something may have happened.
    Abandon,
}

impl Ending {
    pub(crate) fn time_limit(&self) -> Duration {
        match self {
            Self::Record(record, _) => CALL_LIMIT + time_for(record.len()),
            Self::Release | Self::Abandon => CALL_LIMIT,
        }
    }
}

impl Held {
    #[inline]
    pub(crate) fn new(id: RecordId, hold: Box<dyn Hold>) -> Self {
        Self { hold, holder: Holder::new(id) }
    }

    pub(crate) fn id(&self) -> RecordId {
        self.holder.0
    }

    /// Says whether the store confirmed the ending. A record that it did not take is tried again
    /// in the background, under the same claim.
    pub(crate) async fn end(mut self, ending: Ending, timing: &mut Timing) -> bool {
        let hold = &mut *self.hold;
        let limit = if hold.keeps_time() { Duration::MAX } else { ending.time_limit() };
        let call = timing.call(limit, || match &ending {
            Ending::Record(record, ttl) => hold.complete(record.clone(), *ttl),
            Ending::Release => hold.release(),
            Ending::Abandon => hold.abandon(),
        });
        let Err(error) = call.await else {
            return true;
        };
        let id = self.id();
        match ending {
            Ending::Record(record, ttl) => {
                log::warn!(
                    "the work of record {id} is done, but the store did not confirm it: {error}"
                );
                tokio::spawn(self.keep_trying(record, ttl, error, Running::new()));
            }
            Ending::Release => log::warn!("cannot release record {id}: {error}"),
            Ending::Abandon => log::warn!("cannot mark record {id} as interrupted: {error}"),
        }
        false
    }

    /// Starts a release, which can then share its round trip with the next claim.
    pub(crate) fn release_meanwhile(self) -> Option<JoinHandle<bool>> {
        let mut release =
            Box::pin(async { self.end(Ending::Release, &mut Timing::default()).await });
        (&mut release).now_or_never().is_none().then(|| tokio::spawn(release))
    }

    async fn keep_trying(mut self, record: Bytes, ttl: Duration, mut error: Error, _: Running) {
        let (id, started) = (self.id(), Instant::now());
        let limit = Ending::Record(record.clone(), ttl).time_limit();
        for delay in RECORD_RETRIES.build() {
            if matches!(error, Error::ClaimLost) || started.elapsed() > RECORD_RETRY_TIME {
                break;
            }
            sleep(delay).await;
            let attempt = async {
                let mut room = WRITES.room_for(record.len()).await?;
                within_limit(limit, self.hold.complete(record.clone(), ttl))
                    .await
                    .inspect(|()| room.succeed())
            };
            match attempt.await {
                Ok(()) => return log::info!("record {id} is stored now"),
                Err(next) => error = next,
            }
        }
        log::error!("giving up on record {id}, whose work is done: {error}");
    }
}
