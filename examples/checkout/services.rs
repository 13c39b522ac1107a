//! Stand-ins for a payment provider and a mail service. They keep their books in the shop's file, in
//! transactions of their own, so that they outlive its crashes as real ones do.

use sqlx::{Result, SqlitePool};

pub(crate) const TABLES: &str = "
    CREATE TABLE IF NOT EXISTS provider_charges (id INTEGER PRIMARY KEY, reference TEXT, cents INTEGER);
    CREATE TABLE IF NOT EXISTS sent_emails (message_id TEXT, text TEXT)";

/// Knows no idempotency keys: each call is a charge. `None` if the card is declined.
pub(crate) async fn charge(db: &SqlitePool, reference: &str, cents: i64) -> Result<Option<i64>> {
    let insert = "INSERT INTO provider_charges (reference, cents) SELECT ?1, ?2 WHERE ?2 <= 5000 RETURNING id";
    Ok(sqlx::query_scalar(insert).bind(reference).bind(cents).fetch_all(db).await?.pop())
}

pub(crate) async fn find_charge(db: &SqlitePool, reference: &str) -> Result<Option<i64>> {
    sqlx::query_scalar("SELECT id FROM provider_charges WHERE reference = ?")
        .bind(reference)
        .fetch_optional(db)
        .await
}

pub(crate) async fn send_email(db: &SqlitePool, message_id: &str, text: &str) -> Result<()> {
    sqlx::query("INSERT INTO sent_emails VALUES (?, ?)")
        .bind(message_id)
        .bind(text)
        .execute(db)
        .await
        .map(drop)
}

pub(crate) async fn was_sent(db: &SqlitePool, message_id: &str) -> Result<bool> {
    sqlx::query_scalar("SELECT count(*) > 0 FROM sent_emails WHERE message_id = ?")
        .bind(message_id)
        .fetch_one(db)
        .await
}
