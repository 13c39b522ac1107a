CREATE TABLE IF NOT EXISTS idempotency_records (
    id             BLOB PRIMARY KEY NOT NULL,
    -- The token of the request that holds the claim, or wrote the record.
    owner          BLOB,
    -- Times are milliseconds since 1970. NULL for a record; past for a claim whose holder is gone.
    lease_until    INTEGER,
    expires_at     INTEGER NOT NULL,
    -- Set while a claim follows an interrupted one: that one's expiry.
    earlier_expiry INTEGER,
    -- The sealed record, or the claim's trace.
    data           BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS idempotency_records_expires_at ON idempotency_records (expires_at);
