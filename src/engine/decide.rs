//! What becomes of a claimed request's response.

use actix_web::http::StatusCode;

use super::{marker::Disposition, settings::Options};

/// All that the decision rests on.
#[derive(Clone, Copy)]
pub(super) struct Facts {
    pub(super) status: StatusCode,
    /// What the handler asked for.
    pub(super) chosen: Option<Disposition>,
    pub(super) has_retry_after: bool,
    pub(super) source: Source,
    pub(super) has_upload_ended: bool,
    pub(super) steps: StepProgress,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum StepProgress {
    None,
    /// This attempt has started one.
    Begun,
    /// The stored ones turned out to be another request's.
    Foreign,
}

/// Where the answer came from.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Source {
    /// A marked route, for a known caller.
    Protected,
    /// A marked route, for nobody.
    NoScope,
    Unmarked,
    /// An `Err` of inner middleware, which does not tell the route.
    Error,
}

/// The 4xx that another header, or time, can cure.
const CURABLE: [u16; 17] =
    [401, 403, 406, 407, 408, 411, 412, 415, 416, 417, 421, 423, 425, 426, 428, 429, 431];

pub(super) fn decide(facts: Facts, options: &Options) -> Disposition {
    match (facts.steps, by_response(facts, options)) {
        (StepProgress::Foreign, _) => Disposition::Release,
        // Or another request could inherit their values.
        (StepProgress::Begun, Disposition::Release) => Disposition::Unknown,
        (_, decision) => decision,
    }
}

fn by_response(facts: Facts, options: &Options) -> Disposition {
    match (facts.source, facts.chosen) {
        (Source::Unmarked, _) | (Source::NoScope, Some(Disposition::Record)) => {
            Disposition::Release
        }
        (_, Some(chosen)) => chosen,
        (Source::Protected, None) if is_final(facts, options) => Disposition::Record,
        _ if facts.status.is_server_error() => Disposition::Unknown,
        _ => Disposition::Release,
    }
}

fn is_final(facts: Facts, options: &Options) -> bool {
    let status = facts.status;
    // The refusal of a body that was not read says nothing about the whole request.
    if !facts.has_upload_ended && !is_success(status) {
        return false;
    }
    match &options.record_if {
        Some(rule) => rule(status),
        None if options.is_webhook() => status.is_success(),
        None if status.is_client_error() => {
            !(CURABLE.contains(&status.as_u16())
                || facts.has_retry_after
                || options.key.is_fixed_by_sender())
        }
        None => is_success(status),
    }
}

pub(super) fn is_success(status: StatusCode) -> bool {
    status.is_success() || status.is_redirection()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::{
        Disposition::{Record, Release, Unknown},
        *,
    };
    use crate::engine::key_source::KeySource;

    fn facts(status: u16) -> Facts {
        let status = StatusCode::from_u16(status).unwrap();
        Facts {
            status,
            chosen: None,
            has_retry_after: false,
            source: Source::Protected,
            has_upload_ended: true,
            steps: StepProgress::None,
        }
    }

    fn of_each(options: &Options, change: impl Fn(Facts) -> Facts) -> [Disposition; 5] {
        [201, 303, 404, 429, 500].map(|status| decide(change(facts(status)), options))
    }

    #[test]
    fn the_status_decides_by_default() {
        assert_eq!(
            of_each(&Options::default(), |facts| facts),
            [Record, Record, Record, Release, Unknown]
        );
    }

    #[test]
    fn a_4xx_that_may_not_be_the_last_word_frees_the_key() {
        let (default, expected) = (Options::default(), [Record, Record, Release, Release, Unknown]);
        assert_eq!(of_each(&default, |facts| Facts { has_retry_after: true, ..facts }), expected);
        assert_eq!(of_each(&default, |facts| Facts { has_upload_ended: false, ..facts }), expected);
        let from_body = Options { key: KeySource::Custom(Arc::new(|_, _| None)), ..default };
        assert_eq!(of_each(&from_body, |facts| facts), expected);
    }

    #[test]
    fn record_if_decides_only_what_is_recorded() {
        let only = |recorded| Options {
            record_if: Some(Arc::new(move |status| status.as_u16() == recorded)),
            ..Options::default()
        };
        let later = |facts| Facts { has_retry_after: true, ..facts };
        assert_eq!(of_each(&only(429), later), [Release, Release, Release, Record, Unknown]);
        assert_eq!(of_each(&only(500), later), [Release, Release, Release, Release, Record]);
    }

    #[test]
    fn once_a_step_has_begun_nothing_frees_the_key() {
        let with = |steps| of_each(&Options::default(), |facts| Facts { steps, ..facts });
        assert_eq!(with(StepProgress::Begun), [Record, Record, Record, Unknown, Unknown]);
        assert_eq!(with(StepProgress::Foreign), [Release; 5]);
    }

    #[test]
    fn a_webhook_records_only_a_2xx() {
        let mut options = Options::default();
        options.set_key(KeySource::Custom(Arc::new(|_, _| None)), true);
        assert_eq!(of_each(&options, |facts| facts), [Record, Release, Release, Release, Unknown]);
    }

    #[test]
    fn the_handler_overrules_the_status() {
        for chosen in [Record, Release, Unknown] {
            let choose = |facts| Facts { chosen: Some(chosen), ..facts };
            assert_eq!(of_each(&Options::default(), choose), [chosen; 5]);
        }
    }

    #[test]
    fn only_a_known_caller_on_a_marked_route_gets_a_record() {
        let from = |source| of_each(&Options::default(), |facts| Facts { source, ..facts });
        assert_eq!(from(Source::Unmarked), [Release; 5]);
        assert_eq!(from(Source::NoScope), [Release, Release, Release, Release, Unknown]);
        assert_eq!(from(Source::Error), [Release, Release, Release, Release, Unknown]);
    }
}
