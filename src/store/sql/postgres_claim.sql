-- Arrays of $1 id, $2 owner, $3 lease and $4 TTL in milliseconds, and $5 trace. Returns the owners
-- that won or found a record; the others are busy. A replay only reads, and of a large record only its size.
WITH asked AS (
    -- The subselect hides the batch's size, so that one cached plan serves all.
    SELECT * FROM unnest((SELECT $1), (SELECT $2), (SELECT $3), (SELECT $4), (SELECT $5))
        AS claim (id, owner, lease_ms, ttl_ms, trace)
    LEFT JOIN LATERAL (
        SELECT true AS stands, CASE WHEN lease_until IS NULL THEN length(data) END AS size,
            CASE WHEN lease_until IS NULL AND length(data) <= {large} THEN data END AS record
        FROM {table}
        WHERE id = claim.id AND expires_at > now()
            AND (lease_until IS NULL OR (lease_until > now() AND owner <> claim.owner))
        LIMIT 1
    ) AS standing ON true
), taken AS (
    INSERT INTO {table} AS prior (id, owner, lease_until, expires_at, data)
    SELECT DISTINCT ON (id) id, owner, now() + lease_ms * interval '1 ms',
        now() + (lease_ms + ttl_ms) * interval '1 ms', trace
    FROM asked
    -- A claim that locks have held up writes nothing, since its caller has stopped waiting.
    WHERE stands IS NULL AND clock_timestamp() < now() + interval '2 s'
        AND set_config('lock_timeout', '1500ms', true) IS NOT NULL
    -- One order of locks, so that batches cannot deadlock.
    ORDER BY id
    ON CONFLICT (id) DO UPDATE SET
        owner = excluded.owner,
        lease_until = excluded.lease_until,
        expires_at = excluded.expires_at,
        data = CASE WHEN prior.expires_at > now() THEN prior.data ELSE excluded.data END,
        earlier_expiry = CASE
            WHEN prior.expires_at <= now() THEN NULL
            WHEN prior.owner = excluded.owner THEN prior.earlier_expiry
            ELSE prior.expires_at
        END
    WHERE prior.expires_at <= now() OR prior.lease_until <= now()
        OR (prior.owner = excluded.owner AND prior.lease_until IS NOT NULL)
    RETURNING owner, CASE WHEN earlier_expiry IS NOT NULL THEN data END AS earlier_trace
)
SELECT owner, NULL, earlier_trace FROM taken
UNION ALL
SELECT owner, size, record FROM asked WHERE size IS NOT NULL
