use std::path::PathBuf;

use actix_web::{HttpResponse, Result, error::ErrorInternalServerError as failed, web};
use actix_web_idempotency::{Issued, Receipt};
use rusqlite::{Connection, TransactionBehavior};

type Failure = Box<dyn std::error::Error + Send + Sync>;

pub async fn create_order(
    sku: String,
    receipt: Receipt,
    path: web::Data<PathBuf>,
) -> Result<Issued> {
    let work = move || -> Result<Issued, Failure> {
        let mut connection = Connection::open(&**path)?;
        let tx = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        tx.execute("INSERT INTO orders (sku) VALUES (?1)", [sku])?;
        let reply = receipt.issue(HttpResponse::Created().json(tx.last_insert_rowid()))?;
        tx.execute_batch(reply.sql())?;
        tx.commit()?;
        Ok(reply)
    };
    web::block(work).await?.map_err(failed)
}
