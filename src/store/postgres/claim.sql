-- $1 id, $2 owner, $3 lease and $4 TTL in milliseconds, $5 trace.
-- A replay only reads. No row means that another claim won a race: busy.
-- A claim that locks have held up writes nothing, since its caller has stopped waiting.
WITH standing AS (
    SELECT lease_until, data FROM idempotency_records
    WHERE id = $1 AND expires_at > now()
        AND (lease_until IS NULL OR (lease_until > now() AND owner <> $2))
), taken AS (
    INSERT INTO idempotency_records AS prior (id, owner, lease_until, expires_at, data)
    SELECT $1, $2, now() + $3 * interval '1 ms', now() + ($3 + $4) * interval '1 ms', $5
    WHERE NOT EXISTS (SELECT FROM standing) AND clock_timestamp() < now() + interval '2 s'
        AND set_config('lock_timeout', '1500ms', true) IS NOT NULL
    ON CONFLICT (id) DO UPDATE SET
        owner = excluded.owner,
        lease_until = excluded.lease_until,
        expires_at = excluded.expires_at,
        data = CASE WHEN prior.expires_at > now() THEN prior.data ELSE excluded.data END,
        earlier_expiry = CASE
            WHEN prior.expires_at <= now() THEN NULL
            WHEN prior.owner = $2 THEN prior.earlier_expiry
            ELSE prior.expires_at
        END
    WHERE prior.expires_at <= now() OR prior.lease_until <= now()
        OR (prior.owner = $2 AND prior.lease_until IS NOT NULL)
    RETURNING CASE WHEN earlier_expiry IS NOT NULL THEN data END AS earlier_trace
)
SELECT true, earlier_trace FROM taken
UNION ALL
SELECT false, data FROM standing WHERE lease_until IS NULL
