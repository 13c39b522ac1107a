use actix_web::{HttpResponse, Result, error::ErrorInternalServerError as failed, web};
use actix_web_idempotency::{Issued, Receipt};
use diesel::{connection::SimpleConnection, prelude::*, r2d2};

pub type Pool = r2d2::Pool<r2d2::ConnectionManager<SqliteConnection>>;
type Failure = Box<dyn std::error::Error + Send + Sync>;

pub async fn create_order(sku: String, receipt: Receipt, pool: web::Data<Pool>) -> Result<Issued> {
    let work = move || {
        let mut connection = pool.get()?;
        connection.batch_execute("PRAGMA busy_timeout = 5000")?;
        connection.immediate_transaction(|tx| -> Result<Issued, Failure> {
            let insert = diesel::insert_into(orders::table).values(orders::sku.eq(sku));
            let id: i64 = insert.returning(orders::id).get_result(tx)?;
            let reply = receipt.issue(HttpResponse::Created().json(id))?;
            tx.batch_execute(reply.sql())?;
            Ok(reply)
        })
    };
    web::block(work).await?.map_err(failed)
}

diesel::table! {
    orders {
        id -> BigInt,
        sku -> Text,
    }
}
