-- ARGV: "C" and the owner, "R" and the record, the TTL in milliseconds.
-- A missing key, as after a restart, takes the record too: nobody else has claimed it.
local value = redis.call('GET', KEYS[1])
if value and value:sub(1, 17) ~= ARGV[1] then return value == ARGV[2] and 1 or 0 end
redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3])
return 1
