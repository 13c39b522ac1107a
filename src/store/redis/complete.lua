-- For each key, ARGV has the owner, "R" and the record, and the TTL in milliseconds.
-- Returns a digit for each: 1 if the record is stored.
-- A missing key, as after a restart, takes the record too: nobody else has claimed it.
local values, stored = redis.call('MGET', unpack(KEYS)), {}
for i, key in ipairs(KEYS) do
  local value, owner, record, ttl = values[i], unpack(ARGV, 3 * i - 2, 3 * i)
  if not value or (value:sub(1, 1) == 'C' and value:sub(2, 17) == owner) then
    redis.call('SET', key, record, 'PX', ttl)
    stored[i] = '1'
  else
    stored[i] = value == record and '1' or '0'
  end
end
return table.concat(stored)
