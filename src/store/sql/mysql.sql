CREATE TABLE IF NOT EXISTS idempotency_records (
    id             BINARY(32) PRIMARY KEY,
    -- The token of the request that holds the claim, or wrote the record.
    owner          BINARY(16),
    -- Times are milliseconds since 1970. NULL for a record; past for a claim whose holder is gone.
    lease_until    BIGINT,
    expires_at     BIGINT NOT NULL,
    -- Set while a claim follows an interrupted one: that one's expiry.
    earlier_expiry BIGINT,
    -- The sealed record, or the claim's trace.
    data           LONGBLOB NOT NULL,
    INDEX idempotency_records_expires_at (expires_at)
) ENGINE = InnoDB;
