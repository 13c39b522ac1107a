//! The lease protocol in Redis commands. `claims.lua` describes the stored values.

use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use futures_util::future::join_all;
use redis::{FromRedisValue, Script};

use super::{
    completions::{Completion, Completions},
    link::{Link, Target},
};
use crate::store::{
    Error, RecordId,
    id::to_hex,
    lease::{Ending, Lease, Reply, Server},
};

static CLAIMS: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("claims.lua")));

const NO_EARLIER_TRACE: &[u8; 13] = b"0000000000000";
const CLAIM_HEADER: usize = 43;

pub(super) struct Redis {
    pub(super) link: Arc<Link>,
    completions: Completions,
    pub(super) prefix: String,
}

impl Redis {
    pub(super) fn new(target: Target, prefix: String) -> Self {
        Self { link: Arc::new(Link::new(target)), completions: Completions::default(), prefix }
    }

    fn key(&self, id: RecordId) -> Vec<u8> {
        [self.prefix.as_bytes(), &to_hex(id.as_bytes())].concat()
    }

    pub(super) async fn remove(&self, id: RecordId) -> Result<bool, Error> {
        let mut script = CLAIMS.key(self.key(id));
        script.arg("remove");
        let run = |mut redis| async move { script.invoke_async(&mut redis).await };
        self.link.call(run).await
    }

    async fn act<T: FromRedisValue>(
        &self,
        action: &str,
        lease: &Lease,
        trace: &[u8],
    ) -> Result<T, Error> {
        let mut script = CLAIMS.key(self.key(lease.id));
        script.arg((action, &lease.owner[..], lease.length_ms, lease.ttl_ms, trace));
        let run = |mut redis| async move { script.invoke_async(&mut redis).await };
        self.link.call(run).await
    }
}

impl Server for Redis {
    async fn claim(&self, lease: &Lease, trace: &[u8]) -> Result<Reply, Error> {
        // A plain command settles a first request and a replay, at a fraction of a script's cost.
        let ttl = format!("{:013}", lease.ttl_ms);
        let claim = [b"C", &lease.owner[..], ttl.as_bytes(), NO_EARLIER_TRACE, trace].concat();
        let mut set = redis::Cmd::with_capacity(7, 256);
        set.arg("SET").arg(self.key(lease.id)).arg(claim);
        set.arg(("NX", "GET", "PX", lease.length_ms + lease.ttl_ms));
        let run = |mut redis| async move { set.query_async::<Option<Vec<u8>>>(&mut redis).await };
        let value = Bytes::from(match self.link.call(run).await? {
            None => return Ok(Reply::Won(None)),
            Some(value) if value.starts_with(b"C") => {
                Box::pin(self.act("take", lease, trace)).await?
            }
            Some(value) => value,
        });
        match &value[..] {
            [b'R', ..] => Ok(Reply::Recorded(value.slice(1..))),
            [b'C', ..] if value.len() < CLAIM_HEADER => Err(Error::Damaged),
            [b'C', ..] if value[1..17] != lease.owner => Ok(Reply::Busy),
            [b'C', ..] if value[..CLAIM_HEADER].ends_with(NO_EARLIER_TRACE) => Ok(Reply::Won(None)),
            [b'C', ..] => Ok(Reply::Won(Some(value.slice(CLAIM_HEADER..)))),
            _ => Err(Error::Damaged),
        }
    }

    async fn complete(&self, lease: &Lease, record: &Bytes, ttl_ms: u64) -> Result<bool, Error> {
        let (key, owner) = (self.key(lease.id), lease.owner);
        let completion = Completion { key, owner, record: record.clone(), ttl_ms };
        self.completions.run(&self.link, completion).await
    }

    async fn end(&self, lease: &Lease, ending: Ending) -> Result<bool, Error> {
        let action = match ending {
            Ending::Release => "release",
            Ending::Abandon => "abandon",
        };
        self.act(action, lease, b"").await
    }

    async fn renew(&self, leases: &[Lease]) -> Result<(), Error> {
        let renewals = leases.iter().map(|lease| self.act::<bool>("renew", lease, b""));
        // One dead cluster node must not cancel the renewals on the others.
        let results = join_all(renewals).await;
        results.into_iter().try_for_each(|result| result.map(drop))
    }

    async fn sweep(&self) -> Result<bool, Error> {
        // Redis expires keys by itself.
        Ok(false)
    }

    fn for_keeper(&self) -> Self {
        Self::new(self.link.target.clone(), self.prefix.clone())
    }
}
