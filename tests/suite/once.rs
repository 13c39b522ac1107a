//! Work outside HTTP.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use actix_web_idempotency::{Fallback, Step, StepError};
use futures_util::future::join_all;

use crate::support::{Backend, pause};

on_stores!([file, memory, redis, postgres, sqlite, mariadb] [duplicates_get_the_first_value, a_failure_is_told]);

async fn duplicates_get_the_first_value(backend: Backend) {
    let (idempotency, runs) = (backend.builder().build().unwrap(), Arc::new(AtomicUsize::new(0)));
    // Not actix's runtime, and the futures change threads.
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(3).enable_all().build().unwrap();
    let jobs = (0..24).map(|index| {
        let (idempotency, runs) = (idempotency.clone(), Arc::clone(&runs));
        runtime.spawn(async move {
            let work = async move |_| {
                pause(50).await;
                // JSON could keep neither this key nor this number.
                Ok::<_, String>(BTreeMap::from([((runs.fetch_add(1, SeqCst), 1), f64::INFINITY)]))
            };
            idempotency.once(index % 2, "job 1", work).await.unwrap()
        })
    });
    let values: Vec<_> = join_all(jobs).await.into_iter().map(Result::unwrap).collect();
    runtime.shutdown_background();
    assert!(values.chunks(2).all(|pair| pair == &values[..2]) && values[0] != values[1]);
    assert_eq!(runs.load(SeqCst), 2);
}

async fn a_failure_is_told(backend: Backend) {
    let idempotency = backend.builder().build().unwrap();
    let fail = async |step: Step| Err::<(), _>(step.key().to_owned());
    let Err(StepError::Failed(first_key)) = idempotency.once("jobs", "k", fail).await else {
        panic!()
    };

    let succeed = async |step: Step| Ok::<_, String>((step.key().to_owned(), step.is_recovery()));
    let strict = backend.builder().when_interrupted(Fallback::Refuse).build().unwrap();
    assert!(
        matches!(strict.once("jobs", "k", succeed).await, Err(StepError::Fault(fault)) if !fault.is_temporary())
    );
    assert_eq!(idempotency.once("jobs", "k", succeed).await.unwrap(), (first_key, true));
    assert!(
        idempotency
            .once("jobs", "k", fail)
            .await
            .unwrap_err()
            .to_string()
            .contains("no longer fits")
    );
    assert!(idempotency.once("", "k", succeed).await.unwrap_err().to_string().contains("empty"));
}
