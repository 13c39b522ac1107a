//! The lease protocol in Redis commands. `claims.lua` describes the stored values.

use std::{
    io::Write,
    sync::{Arc, LazyLock},
};

use bytes::Bytes;
use futures_util::future::join_all;
use redis::{FromRedisValue, Pipeline, RedisResult, Script, Value, aio::ConnectionLike};

use super::link::{Connection, Link, Target, store_error};
use crate::store::{
    Error, RecordId,
    id::to_hex,
    lease::{
        Ending, Lease, Reply, Server,
        batch::{Batch, Batches},
    },
};

static CLAIMS: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("claims.lua")));
static COMPLETE: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("complete.lua")));

const NO_EARLIER_TRACE: &[u8; 13] = b"0000000000000";
const CLAIM_HEADER: usize = 43;
/// A larger record would hold up the others in its batch.
const LARGE: usize = 16 << 10;

pub(super) struct Redis {
    pub(super) link: Arc<Link>,
    pub(super) prefix: String,
    claims: Batches<Set, Value>,
    completions: Batches<Complete, Value>,
}

/// Settles a first request and a replay, at a fraction of a script's cost.
struct Set {
    key: Vec<u8>,
    claim: Vec<u8>,
    lifetime_ms: u64,
}

struct Complete {
    key: Vec<u8>,
    owner: [u8; 16],
    record: Bytes,
    ttl_ms: u64,
}

trait Command: Send + Sync + Sized + 'static {
    /// Returns a reply for each command.
    fn send(
        all: &[Self],
        redis: Connection,
    ) -> impl Future<Output = RedisResult<Vec<Value>>> + Send;
}

impl Command for Set {
    async fn send(all: &[Self], mut redis: Connection) -> RedisResult<Vec<Value>> {
        let mut pipeline = Pipeline::with_capacity(all.len());
        for Self { key, claim, lifetime_ms } in all {
            let mut set = redis::Cmd::with_capacity(7, key.len() + claim.len() + 32);
            set.arg(("SET", key, claim, "NX", "GET", "PX", lifetime_ms));
            pipeline.add_command(set);
        }
        redis.req_packed_commands(&pipeline, 0, all.len()).await
    }
}

impl Command for Complete {
    async fn send(all: &[Self], mut redis: Connection) -> RedisResult<Vec<Value>> {
        let mut script = COMPLETE.prepare_invoke();
        for Self { key, owner, record, ttl_ms } in all {
            script.key(key).arg((
                [b"C", &owner[..]].concat(),
                [b"R", &record[..]].concat(),
                ttl_ms,
            ));
        }
        script.invoke_async(&mut redis).await
    }
}

impl Redis {
    pub(super) fn new(target: Target, prefix: String) -> Self {
        let link = Arc::new(Link::new(target));
        Self { claims: Batches::new(), completions: Batches::new(), link, prefix }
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

    async fn run<C: Command>(
        &self,
        batches: &Batches<C, Value>,
        command: C,
        is_large: bool,
    ) -> Result<Value, Error> {
        // A batch's keys would have to share a cluster slot.
        let is_alone = is_large || matches!(self.link.target, Target::Cluster(_));
        let reply = batches.run(command, is_alone, |batch| send(Arc::clone(&self.link), batch));
        reply.await?.extract_error().map_err(store_error)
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

async fn send<C: Command>(link: Arc<Link>, batch: Batch<C, Value>) {
    let (commands, callers) = batch.close();
    let send = |redis| async {
        let replies = C::send(&commands, redis).await?;
        // An error about the server rather than one key, such as READONLY, fails the connection.
        match replies.first() {
            Some(Value::ServerError(error)) if error.code() != "WRONGTYPE" => {
                Err(error.clone().into())
            }
            _ => Ok(replies),
        }
    };
    if !commands.is_empty() {
        callers.answer(link.call(send).await);
    }
}

impl Server for Redis {
    async fn claim(&self, lease: &Lease, trace: &[u8]) -> Result<Reply, Error> {
        let mut claim = Vec::with_capacity(CLAIM_HEADER + trace.len());
        claim.push(b'C');
        claim.extend_from_slice(&lease.owner);
        write!(claim, "{:013}", lease.ttl_ms)?;
        claim.extend_from_slice(NO_EARLIER_TRACE);
        claim.extend_from_slice(trace);
        let set =
            Set { key: self.key(lease.id), claim, lifetime_ms: lease.length_ms + lease.ttl_ms };
        let value = Bytes::from(match self.run(&self.claims, set, false).await? {
            Value::Nil => return Ok(Reply::Won(None)),
            Value::BulkString(value) if !value.starts_with(b"C") => value,
            _ => Box::pin(self.act("take", lease, trace)).await?,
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
        let complete = Complete { key, owner, record: record.clone(), ttl_ms };
        Ok(self.run(&self.completions, complete, record.len() > LARGE).await? == Value::Int(1))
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
