//! The shop's own connections to its SQL database, and the handler that takes a `Receipt`.

use actix_web::{
    HttpRequest, HttpResponse, Result, error::ErrorInternalServerError, rt::time::sleep, web,
};
use actix_web_idempotency::{IdempotencyKey, Receipt};
use sqlx::{AssertSqlSafe, Row};

use super::{Script, State, run};

#[derive(Clone)]
pub(crate) enum Database {
    #[cfg(feature = "postgres")]
    Postgres(sqlx::PgPool),
    #[cfg(feature = "sqlite")]
    Sqlite(sqlx::SqlitePool),
    #[cfg(feature = "mysql")]
    MySql(sqlx::MySqlPool),
}

/// Runs the same code on any of them. `$begin` starts a transaction, or a serializable one.
macro_rules! with_pool {
    ($database:expr, |$pool:ident, $begin:ident| $code:expr) => {
        match $database {
            #[cfg(feature = "postgres")]
            Database::Postgres($pool) => {
                let $begin = ["BEGIN", "BEGIN ISOLATION LEVEL SERIALIZABLE"];
                $code
            }
            #[cfg(feature = "sqlite")]
            Database::Sqlite($pool) => {
                let $begin = ["BEGIN IMMEDIATE"; 2];
                $code
            }
            #[cfg(feature = "mysql")]
            Database::MySql($pool) => {
                let $begin = ["BEGIN", "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE; BEGIN"];
                $code
            }
        }
    };
}

impl Database {
    pub(crate) const ORDERS: &str = "CREATE TABLE receipted (id bigint, name varchar(255))";

    pub(crate) async fn connect(url: &str) -> Self {
        match url.split_once("://").unwrap().0 {
            #[cfg(feature = "postgres")]
            "postgres" => Self::Postgres(sqlx::Pool::connect_lazy(url).unwrap()),
            #[cfg(feature = "sqlite")]
            "sqlite" => {
                let options: sqlx::sqlite::SqliteConnectOptions = url.parse().unwrap();
                Self::Sqlite(sqlx::Pool::connect_lazy_with(
                    options.busy_timeout(std::time::Duration::from_secs(30)),
                ))
            }
            #[cfg(feature = "mysql")]
            "mysql" => Self::MySql(sqlx::Pool::connect_lazy(url).unwrap()),
            other => panic!("no database for {other}"),
        }
    }

    pub(crate) async fn run(&self, sql: &str) {
        with_pool!(self, |pool, _begin| sqlx::raw_sql(AssertSqlSafe(sql))
            .execute(pool)
            .await
            .map(drop)
            .unwrap());
    }

    /// For a query of a number and a text.
    pub(crate) async fn pairs(&self, sql: &'static str) -> Vec<(i64, String)> {
        with_pool!(self, |pool, _begin| {
            let rows = sqlx::raw_sql(sql).fetch_all(pool).await.unwrap();
            rows.iter().map(|row| (row.get(0), row.get(1))).collect()
        })
    }
}

/// `receipt=` is one of `skip`, `roll-back`, `retry` and `linger`; `then=` is `fail`, `panic` or a time.
pub(crate) async fn order_with_receipt(
    request: HttpRequest,
    body: web::Payload,
    key: Option<IdempotencyKey>,
    receipt: Receipt,
    state: web::Data<State>,
) -> Result<HttpResponse> {
    let (script, id) = (Script::of(&request), i64::from(rand::random::<u32>()));
    let insert = format!(
        "INSERT INTO receipted VALUES ({id}, '{}')",
        key.as_ref().map_or("", IdempotencyKey::as_str)
    );
    let mut reply = receipt.issue(run(request, body, id).await?)?;
    let failed = ErrorInternalServerError::<sqlx::Error>;
    with_pool!(state.database.get().unwrap(), |pool, begin| {
        let attempts = match script.get("receipt") {
            Some("retry") => &[false, true][..],
            Some("roll-back") => &[false],
            _ => &[true],
        };
        for commits in attempts {
            let mut transaction = pool
                .begin_with(begin[usize::from(script.get("serializable").is_some())])
                .await
                .map_err(failed)?;
            sqlx::raw_sql(AssertSqlSafe(&*insert))
                .execute(&mut *transaction)
                .await
                .map_err(failed)?;
            reply = receipt.issue(reply)?;
            if script.get("receipt") != Some("skip") {
                sqlx::raw_sql(AssertSqlSafe(reply.sql()))
                    .execute(&mut *transaction)
                    .await
                    .map_err(failed)?;
            }
            if script.get("receipt") == Some("linger") {
                sleep(std::time::Duration::from_secs(3)).await;
            }
            if *commits { transaction.commit().await } else { transaction.rollback().await }
                .map_err(failed)?;
        }
    });
    match script.get("then") {
        Some("fail") => return Err(ErrorInternalServerError("after the transaction")),
        Some("panic") => panic!("the test asked for a panic"),
        _ => sleep(script.millis("then").unwrap_or_default()).await,
    }
    Ok(reply.into())
}
