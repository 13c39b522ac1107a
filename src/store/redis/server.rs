//! The lease protocol in Redis commands. `claims.lua` describes the stored values.

use std::{
    sync::{Arc, OnceLock},
    thread,
    time::Duration,
};

use bytes::Bytes;
use futures_util::future::join_all;
use redis::Value;

use super::{
    check::{self, Objection},
    command::{Command, Key, NO_EARLIER_TRACE, Verb},
    topology::Topology,
};
use crate::store::{
    contract::Stored,
    error::Error,
    expiry::millis,
    id::RecordId,
    lease::server::{Lease, LeaseServer, LeaseStatus},
    transfer::{CALL_LIMIT, LARGE},
};

const CLAIM_HEADER: usize = 43;

#[derive(Clone)]
pub(super) struct Redis {
    pub(super) topology: Arc<Topology>,
    /// Such as "Redis at host:port".
    pub(super) name: String,
    pub(super) prefix: Arc<str>,
    /// A policy that the app has not accepted.
    pub(super) eviction_policy: Option<String>,
    /// Known once the commands have been tried with this prefix.
    pub(super) objection: OnceLock<Option<Objection>>,
}

impl Redis {
    #[inline(always)]
    fn run(&self, id: RecordId, verb: Verb) -> impl Future<Output = Result<Value, Error>> {
        self.run_on(id, None, verb, 0)
    }

    #[inline(always)]
    fn run_on(
        &self,
        id: RecordId,
        large_of: Option<[u8; 16]>,
        verb: Verb,
        size: usize,
    ) -> impl Future<Output = Result<Value, Error>> {
        self.topology.run(
            Command { key: Key { prefix: Arc::clone(&self.prefix), id, large_of }, verb },
            size,
        )
    }

    async fn act(&self, action: &'static str, lease: &Lease) -> Result<(), Error> {
        self.run(lease.id, Verb::act(action, lease, Bytes::new())).await.map(drop)
    }

    /// The owner of the id's large record, if it has one.
    async fn large_of(&self, id: RecordId) -> Result<Option<[u8; 16]>, Error> {
        Ok(match self.run(id, Verb::Get).await? {
            Value::BulkString(value) => read_large(&value).map(|(owner, _)| owner),
            _ => None,
        })
    }

    /// `open` cannot wait on its caller's runtime.
    fn try_commands_on_a_thread(&self) -> Result<Option<Objection>, Error> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let check = check::try_commands(&self.topology, &self.prefix, &self.name);
        let result = thread::scope(|scope| scope.spawn(move || runtime.block_on(check)).join());
        result.map_err(|_| Error::unavailable("the check of its commands failed"))
    }
}

fn read_large(value: &[u8]) -> Option<([u8; 16], usize)> {
    let (owner, size) = value.strip_prefix(b"L")?.split_first_chunk()?;
    Some((*owner, str::from_utf8(size).ok()?.parse().ok()?))
}

impl LeaseServer for Redis {
    async fn claim(&self, lease: &Lease, trace: &[u8]) -> Result<LeaseStatus, Error> {
        let mut reply = self.run(lease.id, Verb::claim(lease, trace)).await?;
        if matches!(&reply, Value::BulkString(value) if value.starts_with(b"C")) {
            reply = Box::pin(
                self.run(lease.id, Verb::act("take", lease, Bytes::copy_from_slice(trace))),
            )
            .await?;
        }
        let value = match reply {
            Value::Nil => return Ok(LeaseStatus::Won),
            Value::BulkString(value) => Bytes::from(value),
            _ => return Err(Error::Damaged),
        };
        match &value[..] {
            [b'R', ..] => Ok(LeaseStatus::Recorded(value.slice(1..))),
            [b'C', ..] if value.len() < CLAIM_HEADER => Err(Error::Damaged),
            [b'C', ..] if value[1..17] != lease.owner => Ok(LeaseStatus::Busy),
            [b'C', ..] if value[..CLAIM_HEADER].ends_with(NO_EARLIER_TRACE) => Ok(LeaseStatus::Won),
            [b'C', ..] => Ok(LeaseStatus::Interrupted(value.slice(CLAIM_HEADER..))),
            value => Ok(LeaseStatus::Large(read_large(value).ok_or(Error::Damaged)?.1)),
        }
    }

    async fn quick_record(&self, id: RecordId) -> Result<Option<Bytes>, Error> {
        Ok(match self.run(id, Verb::Glance).await? {
            Value::BulkString(value) if value.starts_with(b"R") => {
                Some(Bytes::from(value).slice(1..))
            }
            _ => None,
        })
    }

    fn keeps_time(&self) -> bool {
        true
    }

    async fn complete(&self, lease: &Lease, record: &Bytes, ttl: Duration) -> Result<bool, Error> {
        let (owner, mut kind, mut value) = (lease.owner, b'R', record.clone());
        if record.len() > LARGE {
            // It must outlive the value that names it.
            let set = Verb::Set(value, millis(ttl) + millis(CALL_LIMIT));
            Box::pin(self.run_on(lease.id, Some(owner), set, record.len())).await?;
            (kind, value) = (b'L', [&owner, record.len().to_string().as_bytes()].concat().into());
        }
        let may_keep_expiry = kind == b'R' && lease.expiry_suits(ttl);
        let verb = Verb::Complete { owner, kind, value, ttl_ms: millis(ttl), may_keep_expiry };
        let reply = self.run(lease.id, verb).await?;
        Ok(matches!(reply.as_sequence().unwrap_or(std::slice::from_ref(&reply)), [Value::Int(1)]))
    }

    async fn fetch(&self, id: RecordId, size: usize) -> Result<Option<Bytes>, Error> {
        let Some(owner) = self.large_of(id).await? else {
            return Ok(None);
        };
        match self.run_on(id, Some(owner), Verb::Get, size).await? {
            Value::BulkString(record) => Ok(Some(record.into())),
            _ => Err(Error::Damaged),
        }
    }

    async fn checkpoint(&self, lease: &Lease, trace: &Bytes) -> Result<bool, Error> {
        let verb = Verb::act("checkpoint", lease, trace.clone());
        Ok(self.run_on(lease.id, None, verb, trace.len()).await? == Value::Int(1))
    }

    async fn peek(&self, id: RecordId) -> Result<Option<Stored>, Error> {
        let Value::BulkString(value) = self.run(id, Verb::Ask("peek")).await? else {
            return Ok(None);
        };
        let value = Bytes::from(value);
        Ok(match &value[..] {
            [b'R', ..] => Some(Stored::Recorded(value.slice(1..))),
            [b'H', ..] if value.len() >= CLAIM_HEADER => {
                Some(Stored::Held(value.slice(CLAIM_HEADER..)))
            }
            [b'C', ..] if value.len() >= CLAIM_HEADER => {
                Some(Stored::Interrupted(value.slice(CLAIM_HEADER..)))
            }
            value => self
                .fetch(id, read_large(value).ok_or(Error::Damaged)?.1)
                .await?
                .map(Stored::Recorded),
        })
    }

    async fn release(&self, lease: &Lease) -> Result<(), Error> {
        self.act("release", lease).await
    }

    async fn abandon(&self, lease: &Lease) -> Result<(), Error> {
        self.act("abandon", lease).await
    }

    async fn renew(&self, leases: &[Lease]) -> Result<(), Error> {
        // One dead cluster node must not cancel the renewals on the others.
        join_all(leases.iter().map(|lease| self.act("renew", lease))).await.into_iter().collect()
    }

    async fn remove(&self, id: RecordId) -> Result<bool, Error> {
        let large_of = self.large_of(id).await.unwrap_or_default();
        let removed = self.run(id, Verb::Ask("remove")).await? == Value::Int(1);
        if large_of.is_some() {
            self.run_on(id, large_of, Verb::Set(Bytes::new(), 1), 0).await?;
        }
        Ok(removed)
    }

    fn describe(&self) -> String {
        format!("the store in {}, prefix {:?}", self.name, self.prefix)
    }

    fn open(&self) -> Result<(), Error> {
        if let Some(policy) = &self.eviction_policy {
            return Err(Error::unavailable(format!(
                "it may evict records (maxmemory-policy {policy}), and a retry of an evicted key runs \
                 again. Set maxmemory-policy noeviction, or accept that with `.allow_eviction()`"
            )));
        }
        if self.objection.get().is_none() {
            let _ = self.objection.set(self.try_commands_on_a_thread()?);
        }
        self.objection
            .get()
            .and_then(Option::as_ref)
            .map_or(Ok(()), |objection| Err(Error::unavailable(&*objection.text)))
    }
}
