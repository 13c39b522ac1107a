use actix_web::{HttpResponse, Result, error::ErrorInternalServerError as failed, web::Data};
use actix_web_idempotency::{Issued, Receipt};
use sea_orm::{ActiveModelTrait, ConnectionTrait, DatabaseConnection, Set, TransactionTrait};

pub async fn create_order(
    sku: String,
    receipt: Receipt,
    db: Data<DatabaseConnection>,
) -> Result<Issued> {
    let tx = db.begin().await.map_err(failed)?;
    let order = order::ActiveModel { sku: Set(sku), ..Default::default() };
    let order = order.insert(&tx).await.map_err(failed)?;
    let reply = receipt.issue(HttpResponse::Created().json(order.id))?;
    tx.execute_unprepared(reply.sql()).await.map_err(failed)?;
    tx.commit().await.map_err(failed)?;
    Ok(reply)
}

mod order {
    use sea_orm::entity::prelude::*;

    #[derive(Clone, Debug, DeriveEntityModel)]
    #[sea_orm(table_name = "orders")]
    pub struct Model {
        #[sea_orm(primary_key)]
        pub id: i64,
        pub sku: String,
    }

    #[derive(Clone, Copy, Debug, EnumIter, DeriveRelation)]
    pub enum Relation {}

    impl ActiveModelBehavior for ActiveModel {}
}
