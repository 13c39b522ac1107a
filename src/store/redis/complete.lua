-- For each key, ARGV has "C" and the owner, "R" and the record, and the TTL in milliseconds.
-- Returns for each whether the record is stored.
-- A missing key, as after a restart, takes the record too: nobody else has claimed it.
local values, stored = redis.call('MGET', unpack(KEYS)), {}
for i, key in ipairs(KEYS) do
  local value, owner, record, ttl = values[i], unpack(ARGV, 3 * i - 2, 3 * i)
  if not value or value:sub(1, 17) == owner then
    redis.call('SET', key, record, 'PX', ttl)
    stored[i] = 1
  else
    stored[i] = value == record and 1 or 0
  end
end
return stored
