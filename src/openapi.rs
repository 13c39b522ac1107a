//! The header and the refusals, for utoipa.

use std::collections::BTreeMap;

use utoipa::{
    IntoParams, IntoResponses, PartialSchema, ToSchema,
    openapi::{
        ContentBuilder, HeaderBuilder, ObjectBuilder, RefOr, Required, Response, ResponseBuilder,
        Schema, Type,
        path::{Parameter, ParameterBuilder, ParameterIn},
    },
};

use crate::{
    extract::IdempotencyKey,
    key::InvalidKey,
    problem::{Cause, Problem},
};

fn every_refusal() -> [Problem; 9] {
    [
        Cause::InvalidKey(InvalidKey::Character),
        Cause::MissingKey,
        Cause::NoScope,
        Cause::CredentialsChanged,
        Cause::InProgress,
        Cause::NotKept { status: None, location: None },
        Cause::OutcomeUnknown,
        Cause::KeyReused,
        Cause::StoreUnavailable,
    ]
    .map(|cause| Problem { cause, record_id: None })
}

fn of_type(kind: Type, description: &str) -> ObjectBuilder {
    ObjectBuilder::new().schema_type(kind).description(Some(description))
}

/// The `Idempotency-Key` header: `params(IdempotencyKey)`.
impl IntoParams for IdempotencyKey {
    fn into_params(_: impl Fn() -> Option<ParameterIn>) -> Vec<Parameter> {
        let key = ObjectBuilder::new()
            .schema_type(Type::String)
            .min_length(Some(1))
            .max_length(Some(255))
            .pattern(Some("^[!-~]+$"));
        let parameter = (ParameterBuilder::new().name("Idempotency-Key").parameter_in(ParameterIn::Header))
            .required(Required::False)
            .description(Some("A random key for this operation. Send the same one on every attempt, and it runs once."))
            .schema(Some(key));
        vec![parameter.build()]
    }
}

/// The refusals in their default form: `responses((status = 201), Problem)`.
impl IntoResponses for Problem {
    fn responses() -> BTreeMap<String, RefOr<Response>> {
        let mut by_status = BTreeMap::<_, Vec<_>>::new();
        for problem in every_refusal() {
            by_status
                .entry(problem.status().as_u16())
                .or_default()
                .push(format!("`{}`: {problem}", problem.code()));
        }
        let describe = |(status, codes): (u16, Vec<String>)| {
            let content = ContentBuilder::new().schema(Some(Self::schema())).build();
            let mut response = ResponseBuilder::new()
                .description(codes.join("\n\n"))
                .content("application/problem+json", content);
            if matches!(status, 409 | 503) {
                let seconds = HeaderBuilder::new()
                    .schema(Some(of_type(Type::Integer, "The seconds to wait.")));
                response = response.header("Retry-After", seconds.build());
            }
            (status.to_string(), response.build().into())
        };
        by_status.into_iter().map(describe).collect()
    }
}

impl PartialSchema for Problem {
    fn schema() -> RefOr<Schema> {
        let codes = every_refusal().map(|problem| problem.code());
        (ObjectBuilder::new().property("title", of_type(Type::String, "The status in words.")))
            .property("status", of_type(Type::Integer, "The HTTP status."))
            .property(
                "code",
                of_type(Type::String, "The refusal's stable name.").enum_values(Some(codes)),
            )
            .property("detail", of_type(Type::String, "What happened."))
            .property("record_id", of_type(Type::String, "The operation, to quote to support."))
            .property(
                "original_status",
                of_type(Type::Integer, "The status of a response that was not kept."),
            )
            .property("location", of_type(Type::String, "That response's `Location`."))
            .required("status")
            .required("code")
            .required("detail")
            .into()
    }
}

impl ToSchema for Problem {}
