//! The lease protocol in Redis commands. `claims.lua` describes the stored values.

use std::{
    io::Write,
    sync::{Arc, LazyLock},
};

use bytes::{BufMut, Bytes};
use futures_util::future::join_all;
use redis::{
    Cmd, FromRedisValue, Pipeline, RedisResult, RedisWrite, Script, ToRedisArgs, Value,
    aio::ConnectionLike,
};

use super::link::{Connection, Link, Target, store_error};
use crate::store::{
    Error, RecordId,
    batch::{Batch, Batches},
    id::to_hex,
    lease::{Ending, Lease, Reply, Server},
};

static CLAIMS: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("claims.lua")));
static COMPLETE: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("complete.lua")));

const NO_EARLIER_TRACE: &[u8; 13] = b"0000000000000";
const CLAIM_HEADER: usize = 43;
/// A larger record would hold up the others in its batch.
const LARGE: usize = 16 << 10;

pub(super) struct Redis {
    pub(super) link: Arc<Link>,
    pub(super) prefix: Arc<str>,
    claims: Batches<Set, Value>,
    completions: Batches<Complete, Value>,
}

/// Settles a first request and a replay, at a fraction of a script's cost.
struct Set {
    lease: Lease,
    trace: Vec<u8>,
}

struct Complete {
    lease: Lease,
    record: Bytes,
    ttl_ms: u64,
}

trait Command: Send + Sync + Sized + 'static {
    /// Returns a reply for each command.
    fn send(
        all: &[Self],
        prefix: &str,
        redis: Connection,
    ) -> impl Future<Output = RedisResult<Vec<Value>>> + Send;
}

impl Command for Set {
    async fn send(all: &[Self], prefix: &str, mut redis: Connection) -> RedisResult<Vec<Value>> {
        let mut pipeline = Pipeline::with_capacity(all.len());
        for Self { lease, trace } in all {
            let mut set = Cmd::with_capacity(7, prefix.len() + 160);
            set.arg("SET").arg(Key(prefix, lease.id));
            let mut ttl = [0; 13];
            write!(&mut ttl[..], "{:013}", lease.ttl_ms)?;
            set.arg(Joined([b"C", &lease.owner, &ttl, NO_EARLIER_TRACE, trace]));
            set.arg(("NX", "GET", "PX", lease.length_ms + lease.ttl_ms));
            pipeline.add_command(set);
        }
        redis.req_packed_commands(&pipeline, 0, all.len()).await
    }
}

impl Command for Complete {
    async fn send(all: &[Self], prefix: &str, mut redis: Connection) -> RedisResult<Vec<Value>> {
        // Not through `Script`, which allocates for each argument.
        let size: usize = all.iter().map(|one| prefix.len() + 100 + one.record.len()).sum();
        let mut call = Cmd::with_capacity(3 + 4 * all.len(), 64 + size);
        call.arg(("EVALSHA", COMPLETE.get_hash(), all.len()));
        for Self { lease, .. } in all {
            call.arg(Key(prefix, lease.id));
        }
        for Self { lease, record, ttl_ms } in all {
            call.arg((Joined([b"C", &lease.owner]), Joined([b"R", record]), ttl_ms));
        }
        match call.query_async(&mut redis).await {
            Err(error) if error.code() == Some("NOSCRIPT") => {
                COMPLETE.load_async(&mut redis).await?
            }
            replies => return replies,
        };
        call.query_async(&mut redis).await
    }
}

/// One argument, written from its parts.
struct Joined<'a, const N: usize>([&'a [u8]; N]);

impl<const N: usize> ToRedisArgs for Joined<'_, N> {
    fn write_redis_args<W: ?Sized + RedisWrite>(&self, out: &mut W) {
        let mut argument = out.bufmut_for_next_arg(self.0.iter().map(|part| part.len()).sum());
        self.0.iter().for_each(|part| argument.put_slice(part));
    }
}

struct Key<'a>(&'a str, RecordId);

impl ToRedisArgs for Key<'_> {
    fn write_redis_args<W: ?Sized + RedisWrite>(&self, out: &mut W) {
        Joined([self.0.as_bytes(), &to_hex(self.1.as_bytes())]).write_redis_args(out);
    }
}

impl Redis {
    pub(super) fn new(target: Target, prefix: Arc<str>) -> Self {
        let link = Arc::new(Link::new(target));
        Self { claims: Batches::new(), completions: Batches::new(), link, prefix }
    }

    pub(super) async fn remove(&self, id: RecordId) -> Result<bool, Error> {
        let mut script = CLAIMS.key(Key(&self.prefix, id));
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
        let reply = batches.run(command, is_alone, |batch| {
            send(Arc::clone(&self.link), Arc::clone(&self.prefix), batch)
        });
        reply.await?.extract_error().map_err(store_error)
    }

    async fn act<T: FromRedisValue>(
        &self,
        action: &str,
        lease: &Lease,
        trace: &[u8],
    ) -> Result<T, Error> {
        let mut script = CLAIMS.key(Key(&self.prefix, lease.id));
        script.arg((action, &lease.owner[..], lease.length_ms, lease.ttl_ms, trace));
        let run = |mut redis| async move { script.invoke_async(&mut redis).await };
        self.link.call(run).await
    }
}

async fn send<C: Command>(link: Arc<Link>, prefix: Arc<str>, batch: Batch<C, Value>) {
    let (commands, callers) = batch.close();
    let send = |redis| async {
        let replies = C::send(&commands, &prefix, redis).await?;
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
        let set = Set { lease: *lease, trace: trace.to_vec() };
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
        let complete = Complete { lease: *lease, record: record.clone(), ttl_ms };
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
