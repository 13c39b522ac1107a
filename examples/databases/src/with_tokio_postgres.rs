use actix_web::{HttpResponse, Result, error::ErrorInternalServerError as failed, web::Data};
use actix_web_idempotency::{Issued, Receipt};
use deadpool_postgres::Pool;

pub async fn create_order(sku: String, receipt: Receipt, pool: Data<Pool>) -> Result<Issued> {
    let mut client = pool.get().await.map_err(failed)?;
    let tx = client.transaction().await.map_err(failed)?;
    let row = tx.query_one("INSERT INTO orders (sku) VALUES ($1) RETURNING id", &[&sku]).await;
    let id: i64 = row.map_err(failed)?.get(0);
    let reply = receipt.issue(HttpResponse::Created().json(id))?;
    tx.batch_execute(reply.sql()).await.map_err(failed)?;
    tx.commit().await.map_err(failed)?;
    Ok(reply)
}
