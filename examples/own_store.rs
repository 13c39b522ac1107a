//! A whole store on `store::lease`, and its test: `cargo run --example own_store --features testing`.
//!
//! A map under a lock stands in for your server. Each method is what one atomic command must do.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use actix_web_idempotency::{
    RecordId,
    store::{
        Bytes, Error, Stored, conformance,
        lease::{Lease, LeaseServer, LeaseStatus, LeaseStore},
    },
};

#[derive(Clone)]
struct Row {
    owner: Option<[u8; 16]>,
    /// `None` for a record.
    lease_until: Option<Instant>,
    expires: Instant,
    /// While a claim follows an interrupted one: that one's expiry.
    earlier_expiry: Option<Instant>,
    /// The record, or the claim's trace.
    data: Bytes,
}

#[derive(Clone, Default)]
pub(crate) struct Table(Arc<Mutex<HashMap<RecordId, Row>>>);

impl Table {
    /// Changes the row if the owner still has the claim, and says whether it had. `None` deletes it.
    fn if_held(&self, lease: &Lease, change: impl FnOnce(Row) -> Option<Row>) -> bool {
        let mut rows = self.0.lock().unwrap();
        let is_held = rows
            .get(&lease.id)
            .is_some_and(|row| row.owner == Some(lease.owner) && row.lease_until.is_some());
        if is_held && let Some(row) = rows.remove(&lease.id).and_then(change) {
            rows.insert(lease.id, row);
        }
        is_held
    }
}

impl Row {
    fn leased(self, lease: &Lease) -> Self {
        let end = Instant::now() + lease.length;
        Self { owner: Some(lease.owner), lease_until: Some(end), expires: end + lease.ttl, ..self }
    }

    fn let_go(self, expires: Instant) -> Self {
        Self {
            owner: None,
            lease_until: Some(Instant::now()),
            expires,
            earlier_expiry: None,
            ..self
        }
    }
}

impl LeaseServer for Table {
    async fn claim(&self, lease: &Lease, trace: &[u8]) -> Result<LeaseStatus, Error> {
        let (mut rows, now) = (self.0.lock().unwrap(), Instant::now());
        let row = match rows.get(&lease.id).filter(|row| row.expires > now).cloned() {
            Some(Row { lease_until: None, data, .. }) => return Ok(LeaseStatus::Recorded(data)),
            Some(row) if row.owner == Some(lease.owner) => row,
            Some(row) if row.lease_until > Some(now) => return Ok(LeaseStatus::Busy),
            Some(row) => Row { earlier_expiry: Some(row.expires), ..row },
            None => {
                let data = Bytes::copy_from_slice(trace);
                Row { owner: None, lease_until: None, expires: now, earlier_expiry: None, data }
            }
        };
        rows.insert(lease.id, row.clone().leased(lease));
        Ok(row.earlier_expiry.map_or(LeaseStatus::Won, |_| LeaseStatus::Interrupted(row.data)))
    }

    async fn complete(&self, lease: &Lease, record: &Bytes, ttl: Duration) -> Result<bool, Error> {
        let (expires, data) = (Instant::now() + ttl, record.clone());
        self.if_held(lease, |row| Some(Row { lease_until: None, expires, data, ..row }));
        Ok(self.0.lock().unwrap().get(&lease.id).is_some_and(|row| row.owner == Some(lease.owner)))
    }

    async fn release(&self, lease: &Lease) -> Result<(), Error> {
        self.if_held(lease, |row| row.earlier_expiry.map(|expires| row.let_go(expires)));
        Ok(())
    }

    async fn abandon(&self, lease: &Lease) -> Result<(), Error> {
        self.if_held(lease, |row| Some(row.let_go(Instant::now() + lease.ttl)));
        Ok(())
    }

    async fn renew(&self, leases: &[Lease]) -> Result<(), Error> {
        for lease in leases {
            self.if_held(lease, |row| Some(row.leased(lease)));
        }
        Ok(())
    }

    async fn remove(&self, id: RecordId) -> Result<bool, Error> {
        let mut rows = self.0.lock().unwrap();
        let is_free = rows.get(&id).is_some_and(|row| row.lease_until <= Some(Instant::now()));
        Ok(is_free && rows.remove(&id).is_some())
    }

    async fn checkpoint(&self, lease: &Lease, trace: &Bytes) -> Result<bool, Error> {
        let longer = |row: &Row| std::cmp::max_by_key(row.data.clone(), trace.clone(), Bytes::len);
        Ok(self.if_held(lease, |row| Some(Row { data: longer(&row), ..row })))
    }

    async fn peek(&self, id: RecordId) -> Result<Option<Stored>, Error> {
        let (rows, now) = (self.0.lock().unwrap(), Instant::now());
        Ok(rows.get(&id).filter(|row| row.expires > now).cloned().map(|row| {
            match row.lease_until {
                None => Stored::Recorded(row.data),
                Some(end) if end > now => Stored::Held(row.data),
                Some(_) => Stored::Interrupted(row.data),
            }
        }))
    }

    async fn sweep(&self) -> Result<bool, Error> {
        self.0.lock().unwrap().retain(|_, row| row.expires > Instant::now());
        Ok(false)
    }

    fn describe(&self) -> String {
        "the example's table".to_owned()
    }
}

#[actix_web::main]
async fn main() {
    let (table, lease) = (Table::default(), Duration::from_secs(1));
    let store = || LeaseStore::new(table.clone()).lease(lease);
    conformance::run_shared(store(), store(), lease).await;
    println!("the store conforms");
}
