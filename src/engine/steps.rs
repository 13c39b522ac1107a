//! A request's steps: what may be seen of earlier attempts, and when one may start.

use std::rc::Rc;

use actix_web::{HttpRequest, web::Bytes};
use tokio::task::spawn_local;

use super::{
    context::{Keyed, RequestContext},
    decide::StepProgress,
    marker::Idempotent,
};
use crate::{
    operation::{
        step::Reason,
        step_log::{self, Begun},
    },
    record::StepList,
};

/// The steps of a request that holds its claim.
#[derive(Clone)]
pub(crate) struct StepStore(Rc<RequestContext>);

impl StepStore {
    /// `None` for a request that is not protected.
    pub(crate) async fn of(context: &Rc<RequestContext>, request: &HttpRequest) -> Option<Self> {
        let operation =
            context.operation.as_ref().filter(|operation| operation.scope.is_known())?;
        Idempotent::find(context.marker, request)?;
        context.claim.lock().await.as_ref()?;
        // The values would be stored for someone other than this caller.
        let came_late = context.settings.scope.came_late(&operation.scope, request).await;
        (!came_late).then(|| Self(Rc::clone(context)))
    }

    // These two are tasks, since a step that the handler stops polling must not keep the claim.
    pub(crate) async fn begin(&self, name: &str) -> Result<Begun, Reason> {
        let (this, name) = (self.clone(), name.to_owned());
        spawn_local(async move { this.store_start(&name).await })
            .await
            .map_err(|_| Reason::Ended)?
    }

    pub(crate) async fn finish(&self, name: &str, value: Bytes) -> Result<(), Reason> {
        let (this, name) = (self.clone(), name.to_owned());
        spawn_local(async move { this.store_value(&name, value).await })
            .await
            .map_err(|_| Reason::Ended)?
    }

    async fn store_start(&self, name: &str) -> Result<Begun, Reason> {
        let (context, operation) = (&self.0, self.operation()?);
        let mut claim = context.claim.lock().await;
        let claim = claim.as_mut().ok_or(Reason::Ended)?;
        operation.upload.finish().await;
        let fingerprint = operation.upload.fingerprint().ok_or(Reason::UploadUnfinished)?;

        let mut list = context.steps.lock().await;
        let list = list.get_or_insert_with(|| {
            let has_unknown_past = context.is_recovery;
            Box::new(StepList {
                fingerprint,
                credentials: operation.credentials,
                has_unknown_past,
                steps: Vec::new(),
            })
        });
        // A large upload could not be compared on the way in.
        if list.fingerprint.digest != fingerprint.digest {
            context.step_progress.set(StepProgress::Foreign);
            return Err(Reason::OtherRequest);
        }
        list.credentials = list.credentials.and(operation.credentials);
        context.step_progress.set(StepProgress::Begun);
        Ok(step_log::begin(list, name, &operation.seal, claim).await?)
    }

    async fn store_value(&self, name: &str, value: Bytes) -> Result<(), Reason> {
        let (mut claim, mut list) = (self.0.claim.lock().await, self.0.steps.lock().await);
        let (claim, list) = claim.as_mut().zip(list.as_mut()).ok_or(Reason::Ended)?;
        Ok(step_log::finish(list, name, value, &self.operation()?.seal, claim).await?)
    }

    pub(crate) fn max_size(&self) -> usize {
        self.0.settings.options.max_response_size
    }

    fn operation(&self) -> Result<&Keyed, Reason> {
        self.0.operation.as_ref().ok_or(Reason::Ended)
    }
}
