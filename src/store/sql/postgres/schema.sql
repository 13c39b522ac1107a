CREATE TABLE IF NOT EXISTS idempotency_records (
    id             bytea PRIMARY KEY,
    -- The token of the request that holds the claim, or wrote the record.
    owner          bytea,
    -- NULL for a record. In the past for a claim whose holder is gone.
    lease_until    timestamptz,
    expires_at     timestamptz NOT NULL,
    -- Set while a claim follows an interrupted one: that one's expiry.
    earlier_expiry timestamptz,
    -- The sealed record, or the claim's trace.
    data           bytea NOT NULL
);
CREATE INDEX IF NOT EXISTS idempotency_records_expires_at ON idempotency_records (expires_at);
